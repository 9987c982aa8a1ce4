"""Quality control of genotypes: call rates, allele frequency, equilibrium and linkage pruning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
lazy from scipy.special import gammaln, softmax

from torchfos.base.progress import track_progress

_MAX_CALLS_PER_CHUNK = 2**23
_PRUNING_BATCH_SIZE = 256
_NON_AUTOSOMES = ["23", "24", "26", "x", "y", "m", "mt"]


class Genotypes(Protocol):
    """Genotypes that are read in chunks. `chromosomes` has one name per SNP."""

    ids: list[str]
    chromosomes: np.ndarray

    def read_dosages(self, rows: Sequence[int], snps: np.ndarray) -> np.ndarray:
        """Return the (rows, snps) allele counts, with NaN for no call."""


@dataclass(frozen=True)
class SnpFilter:
    """The thresholds that a SNP must meet.

    Attributes
    ----------
    max_missing : the maximum fraction of subjects without a call
    min_maf : the minimum minor allele frequency
    min_hwe_p : the minimum p-value of the exact test of Hardy-Weinberg equilibrium
    max_r2, window : the maximum squared correlation with a retained SNP among the `window` previous
    """

    max_missing: float = 0.05
    min_maf: float = 0.05
    min_hwe_p: float = 1e-6
    max_r2: float = 0.2
    window: int = 50


def compute_missing_fractions(genotypes: Genotypes) -> np.ndarray:
    """Return each subject's (n,) fraction of SNPs without a call."""
    chunks = _iterate_chunks(genotypes, range(len(genotypes.ids)), "Counting calls")
    return np.sum([np.isnan(dosages).sum(1) for dosages in chunks], 0) / len(genotypes.chromosomes)


def find_exclusion_reasons(
    genotypes: Genotypes, rows: Sequence[int], snp_filter: SnpFilter
) -> np.ndarray:
    """Return why each SNP is excluded in the subjects `rows`; empty for a retained SNP."""
    counts = np.concatenate(
        [
            np.stack([(dosages == allele_count).sum(0) for allele_count in range(3)], 1)
            for dosages in _iterate_chunks(genotypes, rows, "Checking SNPs")
        ]
    )
    call_count = counts.sum(1)
    minor_allele_count = counts[:, 1] + 2 * np.minimum(counts[:, 0], counts[:, 2])
    chromosomes = np.strings.replace(np.strings.lower(genotypes.chromosomes), "chr", "")
    hwe_p_values = compute_hardy_weinberg_p_values(counts)
    failures = {
        # Men have one copy of these, so they would show sex and fail the equilibrium test.
        "not on an autosome": np.isin(chromosomes, _NON_AUTOSOMES),
        f"missing in over {snp_filter.max_missing:.0%} of subjects": (
            (len(rows) - call_count) / len(rows) > snp_filter.max_missing
        ),
        f"minor allele frequency below {snp_filter.min_maf:g}": (
            minor_allele_count / np.maximum(2 * call_count, 1) < snp_filter.min_maf
        ),
        f"Hardy-Weinberg p below {snp_filter.min_hwe_p:g}": hwe_p_values < snp_filter.min_hwe_p,
    }
    reasons = np.full(len(genotypes.chromosomes), "", object)
    for reason, is_failed in reversed(failures.items()):
        reasons[is_failed] = reason
    names = np.unique(chromosomes)
    for chromosome in track_progress(names, "Pruning SNPs", len(names)):
        snps = np.flatnonzero((reasons == "") & (chromosomes == chromosome))
        is_linked = _find_linked_snps(genotypes, rows, snps, snp_filter)
        reasons[snps[is_linked]] = f"r² above {snp_filter.max_r2:g} with a nearby SNP"
    return reasons


def _find_linked_snps(
    genotypes: Genotypes, rows: Sequence[int], snps: np.ndarray, snp_filter: SnpFilter
) -> np.ndarray:
    """Return the mask of `snps` that are correlated with a retained SNP in the previous window."""
    is_linked = np.zeros(len(snps), bool)
    chunk_size = max(_PRUNING_BATCH_SIZE, _MAX_CALLS_PER_CHUNK // len(rows))
    for start in range(0, len(snps), chunk_size):
        normalized = genotypes.read_dosages(
            rows, snps[start : start + chunk_size + snp_filter.window]
        ).T
        normalized = np.nan_to_num(normalized - np.nanmean(normalized, 1, keepdims=True))
        normalized /= np.maximum(np.linalg.norm(normalized, axis=1, keepdims=True), 1e-30)
        for batch_start in range(0, min(chunk_size, len(normalized)), _PRUNING_BATCH_SIZE):
            batch = normalized[batch_start : min(batch_start + _PRUNING_BATCH_SIZE, chunk_size)]
            squared_correlations = (
                batch @ normalized[batch_start : batch_start + len(batch) + snp_filter.window].T
            ) ** 2
            is_correlated = np.tril(
                np.triu(squared_correlations > snp_filter.max_r2 + 1e-5, 1), snp_filter.window
            )
            is_pruned = is_linked[start + batch_start :][: is_correlated.shape[1]]
            for snp in np.flatnonzero(is_correlated.any(1)):
                if not is_pruned[snp]:
                    is_pruned |= is_correlated[snp]
    return is_linked


def _iterate_chunks(genotypes: Genotypes, rows: Sequence[int], task: str) -> Iterator[np.ndarray]:
    snps = np.arange(len(genotypes.chromosomes))
    chunks = np.array_split(snps, 1 + len(snps) * len(rows) // _MAX_CALLS_PER_CHUNK)
    return (
        genotypes.read_dosages(rows, chunk) for chunk in track_progress(chunks, task, len(chunks))
    )


def compute_hardy_weinberg_p_values(counts: np.ndarray) -> np.ndarray:
    """Return exact p-values for (snps, 3) `counts` of subjects with 0, 1 and 2 allele copies.

    Given the alleles, h heterozygotes have a probability proportional to 2^h / (a! h! b!), where a
    and b count the homozygotes. The p-value sums those no greater than the observed one.
    """
    observed_counts = counts[:, 1]
    minor_allele_count = observed_counts + 2 * np.minimum(counts[:, 0], counts[:, 2])
    # SNPs with the same numbers of calls and of minor alleles share one distribution.
    keys = counts.sum(1) * (minor_allele_count.max() + 1) + minor_allele_count
    order = np.argsort(keys)
    p_values = np.empty(len(counts))
    for snps in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        call_count, allele_count = counts[snps[0]].sum(), minor_allele_count[snps[0]]
        heterozygotes = np.arange(allele_count % 2, allele_count + 1, 2)
        homozygotes = (allele_count - heterozygotes) // 2
        genotype_counts = [heterozygotes, homozygotes, call_count - heterozygotes - homozygotes]
        log_factorials = gammaln(np.stack(genotype_counts) + 1).sum(0)
        probabilities = softmax(heterozygotes * np.log(2) - log_factorials)
        ascending = np.sort(probabilities)
        observed = probabilities[observed_counts[snps] // 2] * (1 + 1e-9)
        p_values[snps] = ascending.cumsum()[np.searchsorted(ascending, observed, "right") - 1]
    return p_values
