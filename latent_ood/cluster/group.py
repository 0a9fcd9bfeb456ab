"""Joined processes: which seeds are whose, waiting for each other, and passing on a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from latent_ood.cluster.notes import Note, Notes
from latent_ood.errors import InputError


class Cluster(NamedTuple):
    """One process's place among the others. The default is a process that runs alone."""

    rank: int = 0
    size: int = 1
    notes: Notes | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        return range(self.rank, count, self.size)

    @contextmanager
    def together(self, stage: str) -> Iterator[None]:
        """No process goes past the end until all have reached it. An error in one is then raised in all."""
        if self.notes is None:
            yield
            return
        stages = [*self.notes.own.get("passed", []), stage]

        def has_passed(note: Note) -> bool:
            return len(note.get("passed", [])) >= len(stages)

        def all_have_ended(notes: list[Note]) -> bool:
            return all(has_passed(note) or "failure" in note for note in notes)

        try:
            yield
            self.notes.post(passed=stages)
            notes = self.notes.wait_for(all_have_ended)
        except BaseException as error:
            self.notes.post(failure=str(error) or type(error).__name__)
            self.notes.wait_for(all_have_ended)  # the others may still be saving
            raise
        for rank, note in enumerate(notes):
            if not has_passed(note):  # the failure of one that has passed belongs to the next stage
                raise InputError(f"process {rank} stopped: {note['failure']}")

    def others_failed(self) -> bool:
        return self.notes is not None and any("failure" in note for note in self.notes.read())
