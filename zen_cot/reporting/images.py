"""Encodes figures, and the text that goes into them."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from zen_cot.reporting.display import escape_control_characters


def encode_figure(figure: Figure, image_formats: Sequence[str]) -> dict[str, bytes]:
    """Returns the file contents for each format."""
    images, layout_engine = {}, figure.get_layout_engine()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers reject Type 3 fonts.
        for image_format in image_formats:
            figure.savefig(stream := io.BytesIO(), format=image_format, dpi=110)
            images[image_format] = stream.getvalue()
            figure.set_layout_engine("none")  # The layout is half of the time, and is now done.
    figure.set_layout_engine(layout_engine)
    return images


def escape_label(text: str) -> str:
    """Matplotlib parses text between dollar signs as a formula, and SVG forbids control codes."""
    return escape_control_characters(text).replace("$", r"\$")
