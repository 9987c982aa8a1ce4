"""Registering one shard of a study's subjects, while other processes register the rest.

Only the first shard reads the whole cohort, to write the plan. The others read only their subjects.
"""

from dataclasses import dataclass
from typing import Self

from torchfos.base.errors import InputError
from torchfos.cohort.loading.scan_reader import ScanReader
from torchfos.cohort.loading.subject_table import remove_excluded_subjects
from torchfos.config.study import StudyConfig
from torchfos.execution.local import register_subjects
from torchfos.execution.resources import use_execution_context
from torchfos.io.tables.table import read_table
from torchfos.mesh.surface import Surface
from torchfos.store.keys import build_registration_hasher
from torchfos.store.meshes import MeshCache
from torchfos.store.plan import Plan, hash_study, read_plan
from torchfos.store.registrations import RegistrationStore, StoredRegistration
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.check import Purpose
from torchfos.workflows.prepare import plan_study


@dataclass(frozen=True)
class Shard:
    """Shard `number` of `count`, numbered from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        number, _, count = (field.strip() for field in text.partition("/"))
        if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
            raise InputError(f"--shard: '{text}' is not I/N with I from 1 to N, such as 3/20")
        return cls(int(number), int(count))

    def select_keys(self, plan: Plan) -> dict[int, str]:
        """Return the registration key of each table row in this shard."""
        return dict(list(zip(plan.rows, plan.keys, strict=True))[self.number - 1 :: self.count])


def register_shard(config: StudyConfig, shard: Shard, purpose: Purpose) -> tuple[int, list[str]]:
    """Register the shard's missing subjects. Return its subject count and failure messages."""
    if not config.output:
        raise InputError("output: this key is required to register")
    table = remove_excluded_subjects(config, read_table(config.subjects, config.id))
    reader = ScanReader(
        config.model_copy(update={"maps": {}}), table, mesher=MeshCache(config.output)
    )
    run, study_hash = RunDirectory.create(config.output, "run"), hash_study(config, purpose)
    store, read_errors = RegistrationStore(run.path), dict[int, str]()

    def read_current_plan() -> Plan | None:
        """Return the stored plan, unless the study or one of the shard's surfaces has changed."""
        plan = read_plan(run, config.settings)
        if not plan or plan.study_hash != study_hash:
            return None
        hash_registration = build_registration_hasher(plan.space)
        for row, key in shard.select_keys(plan).items():
            try:
                if hash_registration(reader.read_surface(row)) != key:
                    return None
            except InputError as error:  # The file was valid when the plan was written.
                read_errors[row] = str(error).removeprefix(f"subject {table.ids[row]}: ")
        return plan

    with use_execution_context(), run.register_worker(f"shard {shard.number} of {shard.count}"):
        if not (plan := read_current_plan()):
            with run.acquire_lock(wait=True):
                plan = read_current_plan() or plan_study(config, purpose, run)
        keys, hash_registration = shard.select_keys(plan), build_registration_hasher(plan.space)

        def read_planned_surface(row: int) -> Surface:
            if hash_registration(surface := reader.read_surface(row)) != keys[row]:
                raise InputError(f"subject {table.ids[row]}: its surface changed during the run")
            return surface

        def store_result(row: int, result: StoredRegistration) -> None:
            store.write(keys[row], result)

        missing_rows = [row for row, key in keys.items() if not store.read_completed(key)]
        for row in read_errors.keys() & missing_rows:
            result = StoredRegistration.from_error(read_errors[row], config.settings.backend)
            store_result(row, result)
        readable_rows = [row for row in missing_rows if row not in read_errors]
        register_subjects(plan.space, readable_rows, read_planned_surface, store_result)
    failures = {row: run.read_registration_failure(key) for row, key in keys.items()}
    return len(keys), [
        f"subject {table.ids[row]}: {text}" for row, text in failures.items() if text
    ]
