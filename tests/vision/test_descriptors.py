import numpy as np
import pytest
from PIL import Image
from skimage import data

import cmodel_jax as cm
from cmodel_jax.vision.collage import collage
from cmodel_jax.vision.duplicates import duplicate_groups
from cmodel_jax.vision.gradients import Gradients
from cmodel_jax.vision.pyramid import Place, Pyramid

PICTURE = data.camera()[::4, ::4].astype(np.float32) / 255


def test_gradients_follow_a_mirror_and_ignore_the_light():
    features = Gradients()
    cells, channels = features(PICTURE), features.mirrored_channels(21)
    np.testing.assert_allclose(features(PICTURE[:, ::-1]), cells[:, ::-1, channels], atol=2e-3)
    assert np.corrcoef(features(0.6 * PICTURE + 0.3).ravel(), cells.ravel())[0, 1] > 0.99
    assert features(np.ones((128, 128), "f"))[..., :20].max() < 0.01


def test_gradients_show_no_seams_between_tiles():
    whole = data.camera()[:300, :340].astype(np.float32) / 255
    cells, moved = Gradients()(whole), Gradients()(whole[20:, 36:])
    np.testing.assert_allclose(moved[3:, 3:], cells[8:, 12:], atol=1e-3)


def test_a_window_holds_the_levels_cells_and_stops_at_the_border():
    pyramid = Pyramid(PICTURE, Gradients())
    cells, where = pyramid.window(Place(1.0, np.array([16.0, 64.0])), np.array([16, 24]))
    assert where == (slice(4, 16), slice(0, 24))
    np.testing.assert_allclose(cells[:-3, 3:-3], pyramid.level(1.0)[:9, 7:25], atol=1e-3)


def test_copies_are_grouped_and_other_pictures_are_not():
    camera = Image.fromarray(data.camera())
    copies = [
        camera.resize((200, 200)).point(lambda v: 40 + v // 2),
        camera.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        camera.crop((8, 5, 512, 500)),
    ]
    others = [Image.fromarray(a) for a in (data.coins(), data.moon(), data.camera().T)]
    assert duplicate_groups([camera, *copies, *others]).tolist() == [0, 0, 0, 0, 1, 2, 3]


def test_a_collage_buries_the_box_and_keeps_what_is_far_from_it():
    image = Pyramid(PICTURE, Gradients()).image
    buried = collage(image, np.random.default_rng(0), np.array([[10, 20], [70, 80]]))
    np.testing.assert_allclose(buried[90:], PICTURE[90:], atol=0.01)
    assert np.corrcoef(buried[10:70, 20:80].ravel(), PICTURE[10:70, 20:80].ravel())[0, 1] < 0.4


def test_dinov2_matches_its_reference(tmp_path):
    """The values are those of Dinov2Model in transformers, for the same pixels."""
    from huggingface_hub import hf_hub_download

    image = PICTURE[:70, :98]
    cells = cm.Dinov2()(image)
    assert cells.shape == (5, 7, 384)
    expected = [[-0.5481, -0.3262, 0.5432], [2.8547, 6.246, 0.1428], [-0.1423, -0.8161, 0.5231]]
    np.testing.assert_allclose(cells[[0, 2, 4], [0, 5, 6], :3], expected, atol=2e-3)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download("facebook/dinov2-small", name))
    np.testing.assert_array_equal(cm.Dinov2(tmp_path)(image), cells)
    with pytest.raises(cm.InputError, match="nowhere: cannot read"):
        cm.Dinov2(tmp_path / "nowhere")(image)
