"""One line on a finished stage."""

from driftline.core.tables import counted, percent
from driftline.derive.gains import main_results
from driftline.store.manifests import Manifest


def stage_summary(manifest: Manifest) -> str:
    details = manifest.details
    if manifest.stage == "weigh":
        return (
            f"{counted(manifest.counts)}; beta {details['beta']:.3g}, effective sample size "
            f"{details['effective_sample_size']:.0f} ({details['effective_share']:.0%}), "
            f"{percent(details['never_solved_share'])} of tasks never solved"
        )
    if manifest.stage == "evaluate":
        solved = main_results(manifest)["trained"]["solved_by_turn"][-1]
        return f"{counted(manifest.counts)}, {percent(solved)} solved"
    return counted(manifest.counts)
