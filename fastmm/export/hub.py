"""Uploading an export to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError

from fastmm.export.destination import README


@dataclass(frozen=True)
class Upload:
    """The destination of an upload. The fields are as in transformers' `push_to_hub`."""

    repo_id: str
    token: str | bool | None = None
    private: bool | None = None
    commit_message: str | None = None
    commit_description: str | None = None
    revision: str | None = None
    create_pr: bool = False

    @classmethod
    def taken_from(cls, options: dict[str, Any], repo_id: str) -> "Upload":
        """Take the upload's arguments out of `options`, and leave those that are for the export."""
        return cls(repo_id, **{field.name: options.pop(field.name) for field in fields(cls) if field.name in options})

    def send(
        self,
        write: Callable[[Path], None],
        outdated: Sequence[str] = (),
        check: Callable[[str, list[str]], None] | None = None,
    ) -> str:
        """Let `write` fill a temporary folder, and upload that as one commit. Returns the repository's address.

        `check` gets the repository's files first, and may raise. Files matching `outdated` are deleted. A README stays.
        """
        api = HfApi(token=self.token or None)
        repository = api.create_repo(self.repo_id, private=self.private, exist_ok=True)  # fails early on a bad token
        try:
            files = list(api.list_repo_files(repository.repo_id, revision=self.revision))
        except RevisionNotFoundError:  # a new branch starts from the main one
            files = list(api.list_repo_files(repository.repo_id))
        if check is not None:
            check(self.repo_id, files)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, self.repo_id.rpartition("/")[2])
            write(folder)
            if README in files:
                (folder / README).unlink(missing_ok=True)
            if self.revision is not None and not self.create_pr and not self.revision.startswith("refs/pr/"):
                api.create_branch(repository.repo_id, branch=self.revision, exist_ok=True)
            api.upload_folder(
                repo_id=repository.repo_id,
                folder_path=folder,
                commit_message=self.commit_message or "Upload the trained model",
                commit_description=self.commit_description,
                revision=self.revision,
                create_pr=self.create_pr,
                delete_patterns=list(outdated) or None,
            )
        return str(repository)
