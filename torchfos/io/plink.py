"""Reading genotypes from PLINK 1 files."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
lazy from bed_reader import open_bed

from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_SUBJECTS, check_limit
from torchfos.io.files import InputFile

logger = logging.getLogger(__name__)


class PlinkReader:
    """A PLINK 1 file set, given as its .bed file or as the common prefix of its three files."""

    def __init__(self, path: Path) -> None:
        prefix = str(path).removesuffix(".bed")
        self.path = Path(f"{prefix}.bed")
        for file in (Path(f"{prefix}.{suffix}") for suffix in ("bed", "bim", "fam")):
            if not file.is_file():
                raise InputError(f"{file}: no such file; PLINK data are a .bed, .bim and .fam file")
        with self._wrap_parse_errors():
            # bed_reader would split a .bim at tabs only, and treat `#` in an id as a comment.
            family_ids, individual_ids = self._read_name_columns(".fam")
            self.chromosomes, self.snp_names = self._read_name_columns(".bim")
            check_limit(len(family_ids), MAX_SUBJECTS, "subjects", self.path)
            self._bed = open_bed(self.path, len(family_ids), len(self.snp_names))
        self.ids = self._choose_ids(family_ids.tolist(), individual_ids.tolist())

    def read_dosages(self, rows: Sequence[int], snps: np.ndarray) -> np.ndarray:
        """Return the (rows, snps) float32 counts of the first allele, with NaN for no call."""
        with self._wrap_parse_errors():
            return self._bed.read((np.asarray(rows), snps))

    def _read_name_columns(self, suffix: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the first two columns of the .fam or .bim file."""
        if not (path := self.path.with_suffix(suffix)).stat().st_size:
            raise InputError(f"{self.path}: is empty: it has no subjects or no SNPs")
        first, second, _ = np.loadtxt(
            path, str, comments=None, usecols=(0, 1, 4), ndmin=2, encoding="utf-8-sig"
        ).T
        return first, second

    def _choose_ids(self, family_ids: list[str], individual_ids: list[str]) -> list[str]:
        """Return the first of IID, FID and FID_IID that is unique; PLINK requires only the last."""
        joined_ids = list(map("{}_{}".format, family_ids, individual_ids, strict=True))
        if len(set(individual_ids)) < len(individual_ids):
            for name, ids in (("FID", family_ids), ("FID_IID", joined_ids)):
                if len(set(ids)) == len(ids):
                    logger.warning(
                        "%s: the IID repeats, so the ids are %s, such as %s",
                        self.path,
                        name,
                        ids[0],
                    )
                    return ids
        return individual_ids

    def _wrap_parse_errors(self) -> AbstractContextManager[None]:
        return InputFile(self.path, b"").wrap_parse_errors("PLINK data")
