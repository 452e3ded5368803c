"""What the state and the workers are each told of a run's settings."""

import logging
import posixpath
import time
import zipfile
from typing import cast

from scheduler_app.engine.core.fitting import MOST_UNEQUAL
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.situation import Policy, Situation, Timeouts
from scheduler_app.engine.files.file_store import most_file_bytes
from scheduler_app.engine.ports import Assignment, DataSource, Placement
from scheduler_app.engine.storage.restore_points import from_last_restore_point, place_of
from scheduler_app.protocol.fragments import FEW_FRAGMENTS
from scheduler_app.protocol.messages import Data, Recipe, Setup, Training
from scheduler_app.spec.data import is_under
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.scripts import filled
from scheduler_app.spec.settings import Settings


def most_fragments(settings: Settings) -> int:
    """Each needs a step of its own in the round. Past a few, a slower worker must have one for each too."""
    if settings.overlap != "on":
        return 1
    if settings.round_seconds:
        return min(settings.fragments, FEW_FRAGMENTS)
    if (steps := settings.local_steps) is None:
        return settings.fragments
    return min(settings.fragments, steps, max(FEW_FRAGMENTS, steps // MOST_UNEQUAL))


def reads_in_place(settings: Settings) -> bool:
    """Whether the workers are on this machine, and so need no copy of the data."""
    return settings.backend == "local"


def policy_of(assignment: Assignment) -> Policy:
    settings = assignment.settings
    return Policy(
        length=Length(
            rounds=settings.rounds,
            local_steps=settings.local_steps or Settings.model_fields["local_steps"].default,
            steps=settings.steps,
            is_open=settings.is_script,
            fits_link=settings.local_steps is None,
            round_seconds=settings.round_seconds,
            eval_every=settings.eval_every,
        ),
        nodes=settings.nodes,
        min_nodes=settings.min_nodes,
        max_restarts=settings.max_restarts,
        node_wait=assignment.node_wait,
        lr=settings.lr,
        processes=settings.processes,
        batch_size=settings.batch_size,
        accumulate=settings.accumulate,
        best=settings.best,
        patience=settings.patience,
        resumes=bool(assignment.checkpoints),
        keep_every=settings.keep_every,
        may_merge_on_node=settings.may_merge_on_node and not assignment.has_failed_on_nodes,
    )


def timeouts_of(assignment: Assignment) -> Timeouts:
    settings = assignment.settings
    return Timeouts(
        link=assignment.link_timeout,
        setup=settings.setup_timeout,
        stall=settings.stall_timeout,
        round=settings.round_timeout,
        orphan=settings.orphan_timeout,
    )


def setup_for(
    assignment: Assignment,
    rank: int,
    run: Situation,
    placement: Placement,
    *,
    measures: bool,
    takes_over: bool,
    attaches: bool,
) -> Setup:
    settings, outline = assignment.settings, assignment.outline
    return Setup(
        run=assignment.folder.name,
        attempt=assignment.attempt,
        lasts=settings.orphan_timeout if placement.connect else None,
        takes_over=takes_over and bool(assignment.checkpoints or run.has_model),
        attaches=attaches,
        start=time.time(),
        rank=rank,
        processes=settings.processes,
        seat=placement.seat,
        gpus=placement.gpus,
        threads=placement.threads,
        bundle=assignment.bundle.name,
        entry=assignment.entry,
        args=None if settings.args is None else filled(settings.args, settings.params),
        most_file_bytes=most_file_bytes(settings),
        data=_data_of(assignment),
        recipe=recipe_of(outline, settings, assignment.cache_name),
        defaults={
            parameter.name: parameter.default for parameter in outline.parameters if not parameter.required
        },
        cache_name=assignment.cache_name,
        starting_weights=_starting_weights_of(assignment),
        training=cast(Training, {name: getattr(settings, name) for name in Training.__annotations__}),
        variables=settings.variables,
        secrets=assignment.secrets,
        cursors=run.cursors_of(rank),
        most_fragments=most_fragments(settings),
        measures=measures,
        traced_round=min(1, settings.rounds - 1),
        link_timeout=assignment.link_timeout,
        resumes=settings.resumes,
        trial_steps=(settings.steps or 0) if settings.is_script else 0,
        merges_each_step=settings.local_steps == 1,
        place=place_of(from_last_restore_point(assignment.checkpoints)),
        start_folder=outline.layout.start,
        python_path=outline.layout.python_path,
        logs=logging.getLogger("scheduler_app.worker").isEnabledFor(logging.DEBUG),
    )


def recipe_of(outline: Outline, settings: Settings, name: str) -> Recipe:
    recipe = outline.recipe
    has_package = recipe.package != "no" or recipe.source == "uv"
    own = {
        "dependencies": outline.dependencies,
        "setup": settings.setup or "",
        "start": outline.layout.start,
        "project": outline.contents.project or name,
        "package": (outline.layout.package or "") if has_package else "",
        "must_install_package": recipe.package == "yes",
    }
    return cast(Recipe, recipe.model_dump() | own)


def _data_of(assignment: Assignment) -> list[Data]:
    """`../tokens.bin` also appears as `tokens.bin`, unless something else has that name."""
    layout = assignment.outline.layout
    sources = {layout.place_of_data(source.name): source for source in assignment.data}
    if above := [source for source in assignment.data if source.name.startswith("../")]:
        with zipfile.ZipFile(assignment.bundle) as bundle:
            members = bundle.namelist()
        for source in above:
            name = layout.from_top(posixpath.basename(source.name))
            if not any(is_under(other, name) for other in (*members, *sources)):
                sources[name] = source
    return [_entry(name, source, assignment.settings) for name, source in sources.items()]


def _starting_weights_of(assignment: Assignment) -> Data | None:
    source = assignment.starting_weights
    return _entry(source.name, source, assignment.settings) if source else None


def _entry(name: str, source: DataSource, settings: Settings) -> Data:
    return Data(name=name, digest=source.digest, path=str(source.path) if reads_in_place(settings) else "")
