"""All that only checkpoints of older versions need. Their loader tells it the version."""

from vecenv._migrations.content import upgraded as upgraded
from vecenv._migrations.replays import replay_migration as replay_migration
from vecenv._migrations.states import state_migration as state_migration
from vecenv._migrations.states import version_of as version_of
