"""Every use of a Ray internal, but for those in `head` and `notes`. tests/_ray/test_compat.py pins each."""

from ray_torchsource._ray.compat.errors import blaming_the_data, made_brief
from ray_torchsource._ray.compat.executor import (
    AS_CUT,
    AS_YIELDED,
    current_pass,
    deliver_at_once,
    delivering_at_once,
    is_split_by_position,
    only_warnings,
    stop_execution,
)
from ray_torchsource._ray.compat.feeding import (
    CALLS_PER_GPU_ACTOR,
    Enough,
    interleave_read_tasks,
    join_blocks_until,
    mark_as_gpu_stage,
)
from ray_torchsource._ray.compat.pace import start_ray_datas_actors, warm_ray_datas_actors
from ray_torchsource._ray.compat.plans import (
    chain_members,
    datasources,
    has_blocks_of,
    is_held_by_write,
    known_count,
    map_tables,
    mark_as_ours,
    may_enlarge_rows,
    passes_done,
    select_columns,
    selected_columns,
    size_for_task_count,
    upstream_needs,
    with_own_context,
)
from ray_torchsource._ray.compat.processes import (
    first_note,
    forget_notes,
    process_start_time,
    task_attempt,
    when_ray_starts_itself,
)
from ray_torchsource._ray.compat.replays import count_output
from ray_torchsource._ray.compat.shards import WatchedShard, repeat_last_pass
from ray_torchsource._ray.compat.train import (
    checkpointed_by_ray,
    count_no_pass_for_schema,
    datasets_to_split,
    default_execution_options,
    forget_passes,
    records_rows_seen,
    set_passes_done,
    stages_on_rows,
    watch_train_worker,
)
from ray_torchsource._ray.notes import in_worker, note, recall, started_by_this_process
