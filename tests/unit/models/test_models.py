"""The built-in networks, and users' model functions."""

import pytest
import torch
from leaves import build_model
from torch import fx, nn

from dfl_dist.config import Config
from dfl_dist.config.keys import BUILT_IN, FROM_PYTHON
from dfl_dist.errors import InputError
from dfl_dist.models.networks import NETWORKS


def two_layers(input_shape, num_classes, width: int = 3):
    return nn.Sequential(nn.Linear(*input_shape, width), nn.Linear(width, num_classes)).double()


def forgetful(input_shape, num_classes):
    nn.Linear(*input_shape, num_classes)


def build(name, shape, classes=10, **keys):
    return build_model(Config(model=name, **keys), shape, classes)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("mlp", (1, 28, 28), 10, 785 * 200 + 201 * 200 + 201 * 10),
        ("cnn", (1, 28, 28), 10, 26 * 16 + 401 * 32 + (32 * 7 * 7 + 1) * 128 + 129 * 10),
        ("lenet", (3, 32, 32), 10, 89_834),
        ("vgg11", (3, 32, 32), 10, 9_231_114),
        ("resnet18", (3, 32, 32), 100, 11_220_132),
        ("resnet20", (3, 32, 32), 10, 272_474),
    ],
)
def test_size_and_tracing(name, shape, classes, count):
    model, x = build(name, shape, classes), torch.randn(2, *shape)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert not list(model.buffers())
    groups = 2 if name in ("lenet", "resnet20") else 32
    assert all(layer.num_groups == groups for layer in model.modules() if isinstance(layer, nn.GroupNorm))
    assert torch.equal(fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("name", sorted({*BUILT_IN["model"]} - {"transformer"}))
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 70, 45), (28, 28)])
def test_any_image_size_works_on_a_batch_of_one(name, shape):
    with torch.device("meta"):
        assert NETWORKS[name](shape, 7)(torch.zeros(1, *shape)).shape == (1, 7)


def test_layers_are_in_the_textbook_order():
    def initials(name):
        return "".join(type(layer).__name__[0] for layer in NETWORKS[name]((3, 32, 32), 10))

    with torch.device("meta"):
        assert initials("mlp") == "FLRLRL"
        assert initials("cnn") == "CRM" * 2 + "FLRL"
        assert initials("lenet") == "CGRM" * 3 + "FL"
        assert initials("vgg11") == "CGRM" * 2 + "CGRCGRM" * 3 + "FL"


def test_resnet18_equals_torchvisions_with_a_small_stem():
    from torchvision.models import resnet18

    ours = build("resnet18", (3, 16, 16))
    with torch.device("meta"):
        theirs = resnet18(num_classes=10, norm_layer=lambda channels: nn.GroupNorm(32, channels))
        theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.parameters(), strict=True)), assign=True)
    x = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(ours(x), theirs(x))


def test_float_images_in_other_layouts_give_the_same_outputs():
    x = torch.randn(2, 3, 8, 12)
    torch.testing.assert_close(build("cnn", (8, 12, 3))(x.permute(0, 2, 3, 1)), build("cnn", (3, 8, 12))(x))
    torch.testing.assert_close(build("cnn", (8, 12))(x[:, 0]), build("cnn", (1, 8, 12))(x[:, :1]))


@pytest.mark.parametrize("name", ["mlp", f"{__file__}:two_layers"], ids=["built-in", "own"])
def test_the_seed_fixes_the_first_weights_and_spares_the_callers_generator(name):
    state = torch.get_rng_state()
    first, again, other = (next(build(name, (4,), seed=seed).parameters()) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_function_gets_the_shape_the_classes_and_its_keys():
    model = build(f"{__file__}:two_layers", (4,), 6, width="5")
    assert [layer.weight.shape for layer in model] == [(5, 4), (6, 5)]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("cnn", (1, 3, 5), "cnn needs images of at least 4×4"),
        ("vgg11", (784,), r"vgg11 needs images, but a sample has the shape \(784,\)"),
        ("resnet18", (2, 3, 8, 8), "resnet18 needs images"),
        (f"{__file__}:forgetful", (4,), "must return a torch.nn.Module, but returned a NoneType"),
        (FROM_PYTHON, (4,), r"train\(config, model=\.\.\.\)"),
    ],
    ids=["small", "flat", "video", "no module", "from python"],
)
def test_refusals(name, shape, message):
    with pytest.raises(InputError, match=message):
        build(name, shape)
