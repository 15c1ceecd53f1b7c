"""The `cmodel` command. JAX loads only once a command needs it."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import cmodel_jax as cm
from cmodel_jax.errors import InputError

if TYPE_CHECKING:
    from cmodel_jax.metrics import Roc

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
def learn(
    images: Images,
    output: Output,
    background: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Images that do not, if you have some.")
    ] = None,
    method: Annotated[str, typer.Option(help="dense, weber, scale-invariant or star.")] = "dense",
    parts: Annotated[int | None, typer.Option(help="The number of parts.")] = None,
    components: Annotated[int | None, typer.Option(help="The number of views.")] = None,
    features: Annotated[
        str | None, typer.Option(help="gradients, dinov2, or a folder with DINOv2's weights.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Learn a model, and draw where its parts land. FILE.npz gets the picture FILE.npz.png."""
    sheet = output.parent / f"{output.name.removesuffix('.npz')}.npz.png"
    _check_output(output)
    _check_output(sheet)
    options = {"parts": parts, "components": components, "features": features, "seed": seed}
    recognizer = cm.learn(images, background, method=method, **options)  # type: ignore[arg-type]
    recognizer.save(output)
    print(f"Saved {_one_line(output)}")
    cm.plot.save(cm.plot.contact_sheet(recognizer, images), sheet)
    print(f"See where the parts landed in {_one_line(sheet)}")


@app.command()
def detect(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or folders.")],
    as_json: Json = False,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="List the K best objects, however weak.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Save pictures here.")] = None,
    angles: Angles = 1,
    scales: Scales = None,
    exhaustive: Exhaustive = False,
) -> None:
    """Find the object in images. Unreadable ones are reported, and the exit status is 1."""
    from cmodel_jax.vision.images import list_images

    recognizer, errors, sources = _load_recognizer(model, exhaustive), [], []

    def report(error: InputError) -> None:
        errors.append(error)
        _print_error(error)

    for path in paths:
        try:
            sources += list_images(path)
        except InputError as error:
            report(error)
    if draw:
        draw.mkdir(parents=True, exist_ok=True)
    for record in recognizer.iter_detect(sources, top, report, angles=angles, scales=scales or [1]):
        file = Path(record["file"] or "")
        boxes = "".join(
            f"  {[round(edge) for edge in found['box']]}" for found in record["objects"]
        )
        line = f"{record['probability']:.3f}  {_one_line(file)}{boxes}"
        print(json.dumps(record) if as_json else line, flush=True)
        if draw:
            cm.plot.save(cm.plot.detection_figure(file, record), _unused(draw, file.stem))
    if errors:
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
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cmodel_jax")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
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


def _load_recognizer(path: Path, exhaustive: bool) -> "cm.Recognizer":
    recognizer = cm.load(path)
    if not isinstance(recognizer, cm.Recognizer):
        raise InputError(f"{path}: this model is for points, not images")
    if exhaustive and (recognizer := getattr(recognizer, "exhaustive", None)) is None:
        raise InputError(f"{path}: --exhaustive needs a model of the method star, not oriented")
    return recognizer


def _check_output(path: Path) -> None:
    """Fail before the long work, not after it."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: its folder does not exist or cannot be written")


def _unused(folder: Path, stem: str) -> Path:
    """A picture's name that replaces nothing, least of all the photograph itself."""
    path, number = folder / f"{stem}.png", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.png"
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
