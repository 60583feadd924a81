"""The files through which a job's ranks tell its launcher why they left."""

from concurrent.futures import ThreadPoolExecutor

from megatron_ext.util.markers import JobMarkers


def test_an_outcome_is_never_empty_while_another_rank_repeats_it(tmp_path):
    """Slurm may kill that rank at any moment, and an empty outcome would requeue the job."""
    markers = JobMarkers(tmp_path)
    markers.folder.mkdir(parents=True)
    for outcome in ("finished", "refused"):
        markers.report(outcome)
    seen = {markers.outcome.read_text()}
    with ThreadPoolExecutor() as pool:
        reports = pool.submit(lambda: [markers.report("refused") for _ in range(3000)])
        while not reports.done():
            seen.add(markers.outcome.read_text())
    assert seen == {"refused"} and reports.result()
