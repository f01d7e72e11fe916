"""The positive class is the one that a clinician means, whatever the order of the alphabet."""

import pytest

from dfl_dist import InputError
from dfl_dist.tasks.positive import positive_place

PAIRS = "yes/no True/False disease/healthy Case/Control 1/-1 +1/-1 10/9 malignant/benign dead/alive"


@pytest.mark.parametrize(
    ("positive", "negative"),
    [pair.split("/") for pair in PAIRS.split()]
    + [("stroke", "no stroke"), ("unhealthy", "healthy"), ("abnormal", "normal"), ("fraud", "not_fraud")],
)
def test_known_pairs(positive, negative):
    assert positive_place([negative, positive], None) == 1 and positive_place([positive, negative], None) == 0


def test_other_classes_have_none_unless_it_is_named():
    assert [
        positive_place(names, None) for names in (["cat", "dog"], ["F", "M"], ["no", "yes", "maybe"])
    ] == [None] * 3
    assert [positive_place(["cat", "dog"], name) for name in ("Cat", "dog")] == [0, 1]
    assert positive_place(["no", "yes"], "no") == 0 and positive_place(["-1", "1"], "+1") == 1
    with pytest.raises(InputError, match=r"one of cat, dog, but is dgo\. Did you mean dog"):
        positive_place(["cat", "dog"], "dgo")
    with pytest.raises(InputError, match="there are 3"):
        positive_place(["a", "b", "c"], "a")
