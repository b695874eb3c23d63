"""Adds a signature to a TorchScript file, and optionally preprocessing, a tokenizer and labels."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jitney.common.files import StrPath, atomic_path, paths
from jitney.common.modules import quiet_torchscript
from jitney.common.scratch import scratch_folder
from jitney.errors import Error
from jitney.model.formats.archives import copy_with_extra_files, extra_files
from jitney.model.formats.examples import shareable_example, with_method, with_shareable_examples
from jitney.model.formats.tokenizer import read_tokenizer
from jitney.model.learning import learn_signature
from jitney.model.loading import load
from jitney.model.model import require_torchscript
from jitney.model.preprocessing import with_preprocessing
from jitney.model.signature import Signature, with_labels
from jitney.model.softmax import write_with_softmax
from jitney.model.text.encoder import POOLINGS, Encoder
from jitney.model.text.hugging_face import encoder_of_folder
from jitney.model.text.traces import encoder_of_trace
from jitney.model.text.writing import write_text_model
from jitney.verify.probes import Axis


def prepare(
    source: StrPath,
    target: StrPath,
    example: Mapping[str, Any] | None = None,
    *,
    free: Mapping[Axis, str] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    tokenizer: StrPath | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
    max_tokens: int | None = None,
    truncate: bool = False,
    labels: Sequence[str] | None = None,
    softmax: bool = False,
    store_example: bool | None = None,
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
) -> Signature:
    """Writes a TorchScript file again with a signature and an example.

    With any of ``resize``, ``crop``, ``mean`` and ``std``, the new model takes RGB ``uint8`` images
    ``[batch, 3, height, width]`` and needs no example. Without them and ``softmax`` the graph is
    unchanged, so ``target`` may be ``source``.

    With ``tokenizer``, or if ``source`` is a Hugging Face model's folder, the new model takes text
    and needs no example. A folder supplies its own tokenizer, pooling, length and labels.

    Args:
        example: Inputs under the signature's flat names.
        free: The free dimensions and their names. By default, all those that can change.
        resize: The length that the image's shorter side is scaled to.
        crop: The side of the centre crop that is taken after resizing.
        mean: Subtracted from pixels scaled to 0..1: one value, or one for each channel. ``std``
            then divides them likewise.
        tokenizer: A ``tokenizer.json``, which is stored in the file.
        pooling: Makes one embedding of the tokens' vectors: ``mean``, ``cls``, ``max`` or ``last``.
        normalize: Scale embeddings to a length of 1. By default yes, or as the folder says.
        max_tokens: The longest text. By default the folder's, or what the model takes up to 512.
        truncate: Cut longer texts, which are otherwise refused. A call can override this.
        labels: Class names, for the first output that has that many classes.
        softmax: Turn the class scores into probabilities.
        store_example: As for :func:`jitney.save`. By default the file holds only generated data.
    """
    libraries, steps = paths(op_libraries), (resize, crop, mean, std)
    wraps = any(step is not None for step in steps)
    if tokenizer is not None or _is_hugging_face(source):
        if wraps or example or free:
            raise Error("a model of text takes no example or image steps; leave them out")
        read = [source, *libraries, *([tokenizer] if tokenizer else [])]
        with quiet_torchscript(), atomic_path(target, read) as temporary:
            encoder = _read_encoder(source, tokenizer, pooling, libraries, method)
            if encoder.pooling is None and normalize is not None:
                raise Error("only embeddings are normalized; add --pooling, or leave that out")
            if encoder.pooling is not None and softmax:
                raise Error("embeddings are not class scores; leave the softmax out")
            encoder.normalize = encoder.normalize if normalize is None else normalize
            encoder.labels = encoder.labels if labels is None else labels
            return write_text_model(
                encoder,
                temporary,
                max_tokens=max_tokens,
                truncate=truncate,
                softmax=softmax,
                op_libraries=libraries,
            )
    if pooling or truncate or normalize is not None or max_tokens is not None:
        raise Error("the options for text need a tokenizer; add --tokenizer tokenizer.json")
    original = load(source, op_libraries=libraries, method=method, optimize=False)
    require_torchscript(original, source, "prepare")
    files: Mapping[str, bytes] = extra_files(source)
    in_place = not (wraps or softmax) and Path(target).exists() and Path(target).samefile(source)
    with (
        quiet_torchscript(),
        atomic_path(target, libraries if in_place else [source, *libraries]) as temporary,
        scratch_folder(temporary.parent) as scratch,
    ):
        model, inputs, archive = original, dict(example or original.example), Path(source)
        if wraps:
            archive, free = scratch / "wrapped.pt", None
            model, inputs = with_preprocessing(original, source, archive, inputs, *steps)
            files = {name: data for name, data in files.items() if not name.startswith("jitney")}
        if not inputs and original.signature.inputs:
            raise Error(f"'{source}' stores no example; give one with --input")
        signature = learn_signature(
            model.signature, lambda x: model.stream().infer(x), inputs, free
        )
        if labels is not None:
            signature = with_labels(signature, labels)
        if softmax:
            scored, archive = archive, scratch / "softmax.pt"
            write_with_softmax(model, signature, inputs, scored, archive, libraries)
        stored = shareable_example(model, inputs, store_example)
        if not wraps:  # Other methods keep their signatures.
            files = with_shareable_examples(original, files, store_example)
        files = with_method(files, model.method_name, signature, stored)
        copy_with_extra_files(archive, temporary, files)
    return signature


def _is_hugging_face(source: StrPath) -> bool:
    return any(Path(source, name).is_file() for name in ("config.json", "modules.json"))


def _read_encoder(
    source: StrPath,
    tokenizer: StrPath | None,
    pooling: str | None,
    libraries: Sequence[StrPath],
    method: str | None,
) -> Encoder:
    if pooling not in (None, *POOLINGS):
        raise Error(f"pooling is {pooling!r}; use one of {', '.join(POOLINGS)}")
    if tokenizer is None or _is_hugging_face(source):
        if tokenizer is not None:
            raise Error(f"'{source}' has its own tokenizer; leave --tokenizer out")
        return encoder_of_folder(Path(source), pooling)
    original = load(source, op_libraries=libraries, method=method, optimize=False)
    require_torchscript(original, source, "prepare")
    encoder = encoder_of_trace(original, source, read_tokenizer(tokenizer))
    encoder.pooling = pooling
    return encoder
