"""The files beside a model's weights: which of a source's to carry over, and which of an earlier model's to clear."""

import filecmp
import json
import os
import re
import shutil
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import huggingface_hub
from transformers import PreTrainedTokenizerBase

from qbackend.checkpoints.files import Files, refuse_lfs_pointer
from qbackend.checkpoints.source import Source
from qbackend.checkpoints.staging import STALE, Moves
from qbackend.errors import CheckpointError, first_line

WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|mlmodel|keras|nemo|distcp)"
    r"(\.index(\.\w+)?\.json)?"
)
# Saving writes these itself, or they describe weights that are not carried over.
WEIGHT_CONFIGS = re.compile(r"(((adapter|generation|quant|quantize|hf_quant)_)?config|params|recipe)\.(json|yaml)")
# A tokenizer may not write these, and would be changed by another's.
TOKENIZER_ADDITIONS = re.compile(r"(added_tokens|special_tokens_map|chat_template)\.\w+|additional_chat_templates/.*")
# What transformers, PEFT, sentence-transformers and vLLM open without being told its name.
OPENED_BY_NAME = re.compile(
    r"""
    (model|pytorch_model|tf_model|flax_model|gptq_model|adapter_model|consolidated)([-.].*)?
        \.(safetensors|bin|h5|msgpack)(\.index(\.\w+)?\.json)?
    | (adapter|generation|hf_quant|tokenizer|audio_tokenizer|(video_)?preprocessor|processor|sentence_\w+)_config\.json
    | (tokenizer|tekken|vocab|target_vocab|added_tokens|special_tokens_map|normalizer|chat_template)\.json
    | (modules|config_sentence_transformers)\.json
    | (tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\d+)?
    | (vocab|merges)\.txt | (source|target)\.spm | chat_template\.jinja | additional_chat_templates
    """,
    re.VERBOSE,
)
DOCUMENTS = re.compile(r"(readme|licen[cs]e|notice|copying).*|.*\.md", re.IGNORECASE)


@dataclass
class SideFiles:
    """The tokenizer, code and documents of a source model, to be copied beside its quantized weights."""

    paths: dict[str, Path] = field(default_factory=dict)  # where each is on this machine, by its name in the model
    notes: list[str] = field(default_factory=list)
    tokenizer: PreTrainedTokenizerBase | None = None  # of a source that has no files for it

    @classmethod
    def of(cls, source: Source) -> "SideFiles":
        """The tokenizer alone, for a model that is one file."""
        try:
            return cls(tokenizer=source.tokenizer)
        except CheckpointError as error:
            return cls(notes=[f"no tokenizer was written. {error}"])

    @classmethod
    def fetch(cls, files: Files, output: Path) -> "SideFiles":
        """Find, and download if need be, all but the weights and configs of a folder or a hub model."""
        side_files = cls()
        names = side_files._list_names(files, output)
        # A folder that holds weights is another form of the model, such as onnx/ or a trainer's checkpoint.
        left_out = {_top_level(name) for name in names if WEIGHTS.fullmatch(name)} - _module_folders(files)
        for name in names:
            if _is_hidden(name) or _top_level(name) in left_out or WEIGHT_CONFIGS.fullmatch(name):
                continue
            path = files.find(name)
            if path is None:
                raise CheckpointError(f"{files.name!r} lists the file {name!r}, which cannot be read.")
            if OPENED_BY_NAME.fullmatch(PurePosixPath(name).name):
                refuse_lfs_pointer(path)
            side_files.paths[name] = path
        others = sorted(name for name in left_out if not name.startswith(".") and not OPENED_BY_NAME.fullmatch(name))
        if others:
            side_files.notes.append(f"other weights of the source were left out: {', '.join(others)}")
        return side_files

    def replace_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write this tokenizer, and its chat template, in place of the source's own."""
        self.tokenizer = tokenizer
        self.paths = {name: path for name, path in self.paths.items() if not TOKENIZER_ADDITIONS.fullmatch(name)}

    def _list_names(self, files: Files, output: Path) -> list[str]:
        """All the source's files, as the hub lists them, or else as they are found on this machine."""
        config = files.find("config.json")
        assert config is not None
        if files.hub_options.get("local_files_only") and not files.is_local:
            self.notes.append("only cached side files were copied")
        elif not files.is_local:
            revision = files.hub_options.get("revision")
            token = files.hub_options.get("token")
            try:
                return huggingface_hub.list_repo_files(files.name, revision=revision, token=token)
            except Exception as error:  # its types depend on the HTTP library
                self.notes.append(f"only cached side files were copied, as the hub did not answer: {first_line(error)}")
        return _names_under(config.parent, output)

    def copy_to(self, staging: Path, output: Path) -> Moves:
        """Add the files to a staged checkpoint. Returns the moves that clear `output` for it, and delete nothing."""
        holds_a_model = _written_by_transformers(output / "config.json")
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(staging)
        for name, path in self.paths.items():
            target = staging / name
            if DOCUMENTS.fullmatch(name) and (output / name).is_file() and not holds_a_model:
                self.notes.append(f"the output's own {name} was kept, and the source's was not copied")
            elif not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        displaced = sorted(path for path in output.iterdir() if _must_be_set_aside(path, staging / path.name))
        backup = output / f".replaced-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
        if displaced:
            names = ", ".join(path.name for path in displaced)
            self.notes.append(f"earlier files of the output were moved to {backup}: {names}")
        return [(path, backup / path.name) for path in displaced]


def _top_level(name: str) -> str:
    """The file or folder at the model's top level that a file is, or is in."""
    return name.partition("/")[0]


def _is_hidden(name: str) -> bool:
    return any(piece.startswith((".", "__pycache__")) for piece in name.split("/"))


def _names_under(folder: Path, output: Path) -> list[str]:
    """The files of a folder and of its visible subfolders, apart from `output`."""
    names = []
    for parent, subfolders, filenames in os.walk(folder):
        visible = [name for name in subfolders if not name.startswith(".")]
        # Assigned in place, so that os.walk enters only these.
        subfolders[:] = [name for name in visible if Path(parent, name).resolve() != output.resolve()]
        paths = [Path(parent, filename) for filename in filenames]
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return sorted(names)


def _module_folders(files: Files) -> set[str]:
    """The folders of a sentence-transformers model's later stages, some of which have weights of their own."""
    path = files.find("modules.json")
    if path is None:
        return set()
    try:
        module_paths = [PurePosixPath(module["path"]) for module in json.loads(path.read_bytes())]
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} does not list modules and their paths: {first_line(error)}") from error
    return {module_path.parts[0] for module_path in module_paths if module_path.parts}


def _must_be_set_aside(old: Path, new: Path) -> bool:
    """Whether something in the output would be misread or overwritten, and is not simply the earlier save."""
    if old.is_file() and STALE.fullmatch(old.name):
        return False
    if old.name in ("config.json", "generation_config.json") and _written_by_transformers(old):
        return not new.exists()
    if new.exists():
        return not _same_content(old, new)
    return OPENED_BY_NAME.fullmatch(old.name) is not None


def _written_by_transformers(path: Path) -> bool:
    return path.is_file() and b'"transformers_version"' in path.read_bytes()


def _same_content(old: Path, new: Path) -> bool:
    if old.is_dir() and new.is_dir():
        names = {*os.listdir(old), *os.listdir(new)}
        return all(_same_content(old / name, new / name) for name in names)
    return old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)
