"""Conversion of the records of format 1, which has two classes only, to those of format 2."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

type Record = dict[str, Any]


def migrate_metrics(record: Record) -> Record:
    """Return the content of `metrics.json` with the keys of format 2."""
    if "classes" in record:
        return record
    counts = [record["negatives"], record["positives"]]
    classes = [record["negative"], record["positive"]]
    additions: Record = {"classes": classes, "class_counts": counts}
    additions |= {"target": None, "subjects": sum(counts), "testable": True, "shape_metric": None}
    return additions | record


def migrate_site(record: Record) -> Record:
    """Return the summary of a site with the keys of format 2."""
    if "counts" in record:
        return record
    return record | {"counts": [record["negatives"], record["positives"]]}


def migrate_model(metadata: Record, arrays: Record) -> tuple[Record, Record]:
    """Return the `about` record and the arrays of `model.npz` in format 2.

    FLDA's scores have unit variance in each class, so its probabilities follow from the
    cross-validated AUC if the classes are normal. FQDA gets no probabilities.
    """
    if metadata.get("format", 1) > 1:
        return metadata, arrays
    metrics = migrate_metrics(metadata["metrics"])
    metadata = metadata | {"classes": [[label] for label in metrics["classes"]], "target": None}
    if metadata["settings"]["model"]["kind"] == "flda":
        negative_count, positive_count = metrics["class_counts"]
        auc = min(max(metrics["auc"], 0.501), 1 - 0.5 / (negative_count * positive_count))
        slope = math.sqrt(2) * NormalDist().inv_cdf(auc)
        frequencies = np.divide(metrics["class_counts"], negative_count + positive_count)
        calibration = np.append(slope, np.log(frequencies))
        arrays = arrays | {"calibration": calibration}
    return metadata | {"metrics": metrics}, arrays
