"""Build `Results` from given latencies and scores."""

import numpy as np

from fyolo.bench.timing import Timing
from fyolo.study.results import Results
from fyolo.study.schema import Cost, Latency, Machine, Plan, Score, TimingResult, TrainingResult
from fyolo.study.search_space import Runtime, Variant

COST = Cost(classes=2, parameters=1000, macs=5_000_000)


def make_results(*rows, **plan):
    """Each row is (model, engine, latency in ms or a failure reason, score in percent).

    Resampled scores share noise with a standard deviation of 5 points, and add independent noise of 0.5 points.
    """
    rng = np.random.default_rng(0)
    shared_noise = rng.normal(0, 0.05, 200)
    variants = {name: Variant(name, (224, 224)) for name, *_ in rows}
    runtimes = list(dict.fromkeys(Runtime(engine, "fp32") for _, engine, *_ in rows))
    machine, training_results = Machine(cpu="Atom", target="sse4", threads=1, frame="640x480", runtimes=runtimes), {}
    for name, engine, ms, percent in rows:
        slug, runtime, latency = variants[name].slug, f"{engine} fp32", ms
        if not isinstance(ms, str):
            timing = Timing(ms, ms, 1.2 * ms)
            latency = Latency(detail="1.0 fp32", total=timing, network=timing)
        timing_result = TimingResult(subject="", trained=percent is not None, cost=COST, latencies={})
        machine.timed.setdefault(slug, timing_result).latencies[runtime] = latency
        if percent is not None:
            score = Score(
                value=percent / 100, resampled=(percent / 100 + shared_noise + rng.normal(0, 0.005, 200)).tolist()
            )
            scores = training_results.setdefault(slug, TrainingResult(cost=COST, best_epoch=1, fine_tuned=False)).scores
            scores[runtime] = {"map50_all_point": score, "map50_voc07": score}
    return Results(Plan(variants=list(variants.values()), **plan), training_results, [machine])


def get_cells(results):
    return results.get_cells(results.machines[0])
