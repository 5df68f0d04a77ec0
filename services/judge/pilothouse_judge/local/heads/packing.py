"""A head as bytes: a NumPy archive of plain arrays and one JSON text, with no pickle."""

import io
import json
import zlib
from zipfile import BadZipFile

import numpy as np

from pilothouse.errors import one_line
from pilothouse_judge.local.heads.head import Calibration, Head, Voters
from pilothouse_judge.local.ngrams import Vocabulary

# It also stands for all that the numbers were fitted to: the prose of texts.py, the encoder's windows, the
# n-grams' hashes and the untaught logits. A change to any needs a new format, and this one must still open.
FORMAT = 1


class UnusableHead(Exception):
    """Its message completes "the head cannot be used, because"."""


def pack(head: Head) -> bytes:
    about = {"format": FORMAT, "encoder": head.encoder, "names": head.names, "fields": head.fields}
    buffer = io.BytesIO()
    np.savez_compressed(
        buffer,
        allow_pickle=False,
        about=np.array(json.dumps(about)),
        fingerprint=head.fingerprint,
        counts=head.counts,
        seen=head.seen,
        hashes=head.vocabulary.hashes,
        rarity=head.vocabulary.rarity,
        meaning=head.voters.meaning.astype(np.float16),
        spelling=head.voters.spelling.astype(np.float16),
        centres=head.voters.centres.astype(np.float16),
        blend=head.calibration.blend,
        cuts=head.calibration.cuts,
        gate=head.calibration.gate,
    )
    return buffer.getvalue()


def unpack(data: bytes) -> Head:
    try:
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        about = json.loads(arrays["about"].item())
        if about["format"] != FORMAT:
            raise UnusableHead("another version of Pilothouse taught it")
        return Head(
            encoder=about["encoder"],
            fingerprint=arrays["fingerprint"],
            names=about["names"],
            fields=about["fields"],
            counts=arrays["counts"],
            seen=arrays["seen"],
            vocabulary=Vocabulary(arrays["hashes"], arrays["rarity"]),
            voters=Voters(*(arrays[name].astype(np.float32) for name in ("meaning", "spelling", "centres"))),
            calibration=Calibration(arrays["blend"], arrays["cuts"], arrays["gate"]),
        )
    except (ValueError, LookupError, EOFError, BadZipFile, zlib.error) as error:
        raise UnusableHead(f"it is damaged ({one_line(error)})") from None
