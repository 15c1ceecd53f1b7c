"""The `cmodel` command. JAX loads only once a command needs it."""

import atexit
import gc
import json
import os
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import cmodel_jax as cm
from cmodel_jax.errors import InputError

if TYPE_CHECKING:
    from cmodel_jax.metrics import Roc
    from cmodel_jax.recognizers.records import Detection

app = typer.Typer(
    help="Learn an object from cluttered photographs, and find it again.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ModelFile = Annotated[Path, typer.Argument(metavar="FILE", help="A model from `cmodel learn`.")]
Images = Annotated[Path, typer.Argument(metavar="DIR", help="Images that show the object.")]
Background = Annotated[Path, typer.Option(metavar="DIR", help="Images that do not.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the random choices.")]
Angles = Annotated[int, typer.Option(metavar="K", help="Try each image at K angles, such as 24.")]
Scales = Annotated[
    list[float] | None, typer.Option("--scale", help="Try each image at this size. Repeatable.")
]
Features = Annotated[
    str | None, typer.Option(help="gradients, dinov2, or a folder with DINOv2's weights.")
]
Exhaustive = Annotated[
    bool, typer.Option("--exhaustive", help="For a star: try every place, with no detector.")
]


@app.command()
def demo(output: Output = Path("demo.png"), seed: Seed = 0) -> None:
    """Learn faces from scikit-image's sample data, and test on unseen ones."""
    _check_output(output)
    cm.plot.picture_format(output)
    train, test = cm.datasets.faces_in_clutter(seed)
    print(
        f"Learning from {len(train.images)} scenes with a face and {len(train.background)} without."
    )
    recognizer = cm.learn(train.images, train.background, seed=seed)
    curve = cm.metrics.roc(recognizer.score(test.images), recognizer.score(test.background))
    print(f"On unseen faces and unseen clutter, {len(test.images)} scenes of each:")
    _print_rates(curve)
    shown = test.images[:4] + test.background[:2]
    examples = list(zip(shown, recognizer.detect(shown), strict=True))
    cm.plot.save(cm.plot.summary(recognizer, curve, examples), output)
    print(f"Saved {_one_line(output)}")


@app.command()
def samples(folder: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    """Write the demo's images to train, background, test and test-background."""
    from PIL import Image

    _check_new_folder(folder)
    train, test = cm.datasets.faces_in_clutter()
    names = "train", "background", "test", "test-background"
    for name, images in zip(names, (*train[:2], *test[:2]), strict=True):
        (folder / name).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray((255 * image).round().astype("uint8")).save(folder / name / f"{i}.png")
    print(f"Saved {', '.join(names)} in {_one_line(folder)}")


@app.command()
def learn(
    images: Images,
    output: Output,
    background: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images that do not, if you have some.")
    ] = None,
    method: Annotated[str, typer.Option(help="dense, weber, scale-invariant or star.")] = "dense",
    parts: Annotated[int | None, typer.Option(help="The number of parts.")] = None,
    components: Annotated[int | None, typer.Option(help="The number of views or kinds.")] = None,
    features: Features = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Learn a model, and draw where its parts land. FILE.npz gets the picture FILE.npz.png."""
    from cmodel_jax.vision.images import list_images

    _check_output(output)
    _check_output(_sheet_of(output))
    files = list_images(images)
    options = {"parts": parts, "components": components, "features": features, "seed": seed}
    warnings.filterwarnings("ignore", category=cm.NothingLearnedWarning)  # it is printed below
    recognizer = cm.learn(files, background, method=method, **options)  # type: ignore[arg-type]
    report = recognizer.report
    assert report
    shown = [files[i] for i in report.members] or files
    saved = _save_with_sheet(recognizer, shown, output)
    if as_json:
        each = zip(files, report.probabilities.tolist(), strict=True)
        listed = [{"file": str(file), "probability": value} for file, value in each]
        facts = {"learned": report.learned, "p_value": report.p_value, "share": report.share}
        print(json.dumps(saved | facts | {"images": listed}))
        return
    print(report.verdict)
    if report.learned is not False:
        lacking = [file for file, p in zip(files, report.probabilities, strict=True) if p <= 0.5]
        print(
            f"The object is in {len(report.members)} of the {len(files)} images."
            " These seem to lack it:"
            if lacking
            else f"All {len(files)} images are taken to hold the object."
        )
        for file in lacking:
            print(f"  {_one_line(file)}")
    print(f"Saved {_one_line(output)}")
    print(f"See where the parts landed in {_one_line(saved['sheet'])}")


@app.command()
def discover(
    images: Annotated[Path, typer.Argument(metavar="DIR", help="Images of anything.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new or empty folder.")
    ],
    features: Features = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find the categories in unlabelled images, each with a model, its images and a picture."""
    from cmodel_jax.storage import write_atomically

    _check_new_folder(output)
    found = cm.discover(images, seed=seed, features=features or "gradients")
    output.mkdir(exist_ok=True)
    categories: list[dict[str, Any]] = [
        _save_with_sheet(each.recognizer, each.images, output / f"category-{k}.npz")
        | {"p_value": each.p_value, "images": list(map(str, each.images))}
        for k, each in enumerate(found.categories)
    ]
    text = json.dumps({"categories": categories, "left_out": list(map(str, found.left_out))})
    write_atomically(output / "categories.json", lambda file: file.write(text.encode()))
    lines = [f"  {len(each['images'])} images: {_one_line(each['sheet'])}" for each in categories]
    lines = [
        found.verdict,
        *lines,
        f"Saved the lists of images in {_one_line(output)}/categories.json",
    ]
    print(text if as_json else "\n".join(lines))


@app.command()
def merge(
    models: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Models learned apart.")],
    output: Output,
) -> None:
    """Join models into one mixture, whose components are numbered in the order given."""
    _check_output(output)
    cm.merge([cm.load(model) for model in models]).save(output)
    print(f"Saved {_one_line(output)}")


@app.command()
def detect(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or folders.")],
    as_json: Json = False,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="List the K best objects, however weak.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Save pictures here.")] = None,
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the objects' masks here.")
    ] = None,
    responsibilities: Annotated[
        bool, typer.Option("--responsibilities", help="Say which component each image shows.")
    ] = False,
    angles: Angles = 1,
    scales: Scales = None,
    exhaustive: Exhaustive = False,
) -> None:
    """Find the object in images. Unreadable ones are reported, and the exit status is 1."""
    from cmodel_jax.vision.images import list_images

    recognizer, failed, sources = _load_recognizer(model, exhaustive), False, []
    numbers: Counter[Path] = Counter()

    def report(error: InputError) -> None:
        nonlocal failed
        failed = True
        _print_error(error)

    for path in paths:
        try:
            sources += list_images(path)
        except InputError as error:
            report(error)
    for folder in filter(None, (draw, masks)):
        folder.mkdir(parents=True, exist_ok=True)
    for record in recognizer.iter_detect(
        sources, top, report, angles=angles, scales=scales or [1], responsibilities=responsibilities
    ):
        file = Path(record["file"] or "")
        if masks:
            record["mask"] = str(_unused(masks, file.stem, numbers))
            cm.plot.save_mask(recognizer.mask(file, record), record["mask"])
        print(json.dumps(record) if as_json else _described(record), flush=True)
        if draw:
            cm.plot.save(cm.plot.detection_figure(file, record), _unused(draw, file.stem, numbers))
    if failed:
        raise typer.Exit(1)


@app.command()
def evaluate(
    model: ModelFile,
    images: Images,
    background: Background,
    as_json: Json = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="PICTURE", help="Save the ROC curve.")
    ] = None,
    angles: Angles = 1,
    scales: Scales = None,
    exhaustive: Exhaustive = False,
) -> None:
    """Measure how well a model tells images with the object from those without."""
    if plot:
        _check_output(plot)
        cm.plot.picture_format(plot)
    recognizer = _load_recognizer(model, exhaustive)
    scores = (
        recognizer.score(each, angles=angles, scales=scales or [1]) for each in (images, background)
    )
    curve = cm.metrics.roc(*scores)
    _print_rates(curve, as_json)
    if plot:
        cm.plot.save(cm.plot.summary(recognizer, curve), plot)


@app.command()
def show(model: ModelFile, output: Output) -> None:
    """Draw a model: its parts, and the history of its learning."""
    _check_output(output)
    cm.plot.save(cm.plot.summary(cm.load(model)), output)


def main() -> None:
    # Collecting among JAX's own objects, as they load and at the exit, takes half a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cmodel_jax")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Pillow warns of odd metadata and large images, and JAX of a cache that it cannot use.
    warnings.filterwarnings("ignore", module="PIL|jax._src.compiler")
    try:
        app()
    except InputError as error:
        _print_error(error)
        sys.exit(1)
    except OSError as error:
        _print_error(f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(1)


def _described(record: "Detection") -> str:
    words = [f"{record['probability']:.3f}", _one_line(record["file"])]
    if "component" in record:
        words.append(
            "undecided" if record["component"] is None else f"component {record['component']}"
        )
    if len(record["objects"]) > 1:
        words.append(f"{len(record['objects'])} objects")
    boxes = ([round(edge) for edge in found["box"]] for found in record["objects"])
    return "  ".join([*words, *map(str, boxes)])


def _sheet_of(model: Path) -> Path:
    return model.parent / f"{model.name.removesuffix('.npz')}.npz.png"


def _save_with_sheet(recognizer: "cm.Recognizer", images: list, path: Path) -> dict[str, Any]:
    recognizer.save(path)
    cm.plot.save(cm.plot.contact_sheet(recognizer, images), _sheet_of(path))
    return {"model": str(path), "sheet": str(_sheet_of(path))}


def _load_recognizer(path: Path, exhaustive: bool) -> "cm.Recognizer":
    recognizer = cm.load(path)
    if not isinstance(recognizer, cm.Recognizer):
        raise InputError(f"{path}: this model is for points, not images")
    if exhaustive and (recognizer := getattr(recognizer, "exhaustive", None)) is None:
        raise InputError(f"{path}: --exhaustive needs one model of the method star, not oriented")
    return recognizer


def _check_output(path: Path) -> None:
    """Fail before the long work, not after it."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: its folder does not exist or cannot be written")


def _check_new_folder(path: Path) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path}: is not a new or empty folder")
    _check_output(path / "file" if path.exists() else path)


def _unused(folder: Path, stem: str, numbers: Counter[Path]) -> Path:
    """A picture's name that replaces nothing, least of all the photograph itself."""
    path = first = folder / f"{stem}.png"
    while path.exists():
        numbers[first] += 1
        path = folder / f"{stem}-{numbers[first] + 1}.png"
    return path


def _print_rates(curve: "Roc", as_json: bool = False) -> None:
    names = ("equal_error_rate", "auc", "detection_rate_at_zero_false_alarms")
    rates = {name: getattr(curve, name) for name in names}
    lines = (f"  {name.replace('_', ' ')}: {rate:.1%}" for name, rate in rates.items())
    print(json.dumps(rates) if as_json else "\n".join(lines))


def _print_error(error: object) -> None:
    print(f"error: {_one_line(error)}", file=sys.stderr)


def _one_line(text: object) -> str:
    """Escape the line breaks, control codes and undecodable bytes that a file's name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
