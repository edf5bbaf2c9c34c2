"""Audio files to .lace files and back, in flat memory."""

from .decoding import decode_file
from .describing import describe_file
from .encoding import encode_file
from .timeline import Gap

__all__ = ["Gap", "decode_file", "describe_file", "encode_file"]
