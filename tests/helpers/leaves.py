"""The leaves' entry points, called with a whole Config in place of their few settings."""

from dfl_dist import algorithms, models
from dfl_dist.config.settings import select
from dfl_dist.data.sources import loading as sources
from dfl_dist.store import finding
from dfl_dist.tasks import losses


def load_dataset(config, given=None):
    return sources.load_dataset(select(config, sources.DataSettings), given)


def build_model(config, shape, classes):
    return models.build_model(config.model, config.keys_of("model"), config.seed, shape, classes)


def build_loss(config, class_counts):
    built_in = {"cross-entropy": losses.cross_entropy, "balanced": losses.Balanced(class_counts)}
    return built_in.get(config.loss) or losses.UsersLoss(config.loss, config.keys_of("loss"))


def run_folder(config):
    return finding.run_folder(algorithms.resolve(config))
