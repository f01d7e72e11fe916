"""A verb works on any view of the state, and says so where it gets a copy that is then lost."""

import pytest
from comparison import assert_same_run, refusal, run

import dfl_dist


class Gossiping(dfl_dist.Algorithm):
    ignores = ("participation", "server_lr", "density")

    def __init__(self, how: str):
        self.how = how

    def round(self, fed, state):
        exec(self.how, {"fed": fed, "state": state, "x": state.clients["x"]})


GOSSIPING = {"algorithm": f"{__name__}:Gossiping", "topology": "ring", "local_epochs": 1}


@pytest.mark.parametrize(
    "how",
    [
        "fed.train(x); fed.gossip(x[fed.active])",
        "z = x.clone(); fed.gossip(z); fed.train(x)",
        "fed.train(x[fed.active]); fed.gossip(x)",
        "fed.train(x); fed.gossip(x[:, :5], x[:, 5:] + 0)",
        "fed.train(x); fed.round == 3 and fed.gossip(x.float())",
    ],
)
def test_a_verb_on_a_copy_says_so(how):
    (warning,) = [text for text in run(GOSSIPING | {"how": how}).summary["warnings"] if "fed." in text]
    assert f"fed.{'train' if 'train(x[' in how else 'gossip'} a tensor that it then neither reads" in warning


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        ("z = fed.train(x.clone()); fed.gossip(z); x.copy_(z)", 1),
        ("z = fed.train(x.clone()); fed.gossip(z[:, :9], z[:, 9:]); state.clients['x'] = z", 1),
        ("fed.train(x); fed.gossip(x[:, ::2], x[:, 1::2])", 3),
        (
            "fed.train(x); fed.gossip(*(part.mT if part.dim() > 2 else part for part in fed.split(x).values()))",
            3,
        ),
    ],
)
def test_gossip_on_any_view_or_on_a_copy_that_is_used_is_plain_gossip(how, ranks):
    outcome = run(GOSSIPING | {"how": how}, ranks)
    assert not any("fed." in text for text in outcome.summary["warnings"])
    assert_same_run(outcome, run(GOSSIPING | {"algorithm": "dfedavg"}))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("fed.mean(x, weights=0 * fed.sample_counts)", "add up to 0 in round 1"),
        ("fed.gossip(fed.initial.expand(len(x), -1))", "rows share their memory"),
    ],
)
def test_a_mean_or_a_gossip_with_no_meaning_is_refused(how, message):
    assert message in refusal(GOSSIPING | {"how": how}, 3)
