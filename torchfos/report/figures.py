"""The style and encoding of matplotlib figures. No display is needed."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

lazy import matplotlib.image
lazy import matplotlib.style
lazy from matplotlib.figure import Figure

from torchfos.base.formatting import replace_control_characters

# Okabe and Ito's colors, which color-blind readers can distinguish.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8ad1e", "#555555")
POSITIVE_COLOR, NEGATIVE_COLOR, MUTED_COLOR, TEXT_COLOR = "#b2182b", "#2166ac", "#8a929b", "#1d2329"
DIVERGING_COLORMAP = "RdBu_r"

_PNG_DPI = 300
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler('color', {list(PALETTE)})",
    "legend.frameon": False,
    "figure.dpi": 150,
    "text.parse_math": False,  # A $ in a user's text is literal.
    "svg.fonttype": "none",  # The browser renders the text, in any script that it has a font for.
    "svg.hashsalt": "torchfos",
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Override the user's matplotlib style. Use it as a decorator on functions that plot."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure that pyplot does not track. Sizes are inches; a page is 10 wide."""
    return Figure((width, height), layout="constrained")


@use_report_style()
def encode_figure(figure: Figure, file_format: Literal["svg", "png"]) -> bytes:
    """Return the content of an image file."""
    if engine := figure.get_layout_engine():  # `savefig` would draw twice to compute the layout.
        engine.execute(figure)
        figure.set_layout_engine(None)
    # The default PNG compression takes three times as long, for files that are 10% smaller.
    options: dict[str, Any] = (
        {"dpi": _PNG_DPI, "pil_kwargs": {"compress_level": 2}} if file_format == "png" else {}
    )
    figure.savefig(buffer := io.BytesIO(), format=file_format, metadata={"Date": None}, **options)
    if file_format == "png":
        return buffer.getvalue()
    # matplotlib disables smoothing, which makes downscaled bitmaps jagged.
    svg = re.sub(r' style="image-rendering:[\w:;-]+"', "", buffer.getvalue().decode())
    return replace_control_characters(svg).encode()


def export_figure(output_directory: Path, figure: Figure, stem: str) -> str:
    """Write `figure` as `stem`.png and `stem`.svg, and return its data URI."""
    (output_directory / f"{stem}.png").write_bytes(encode_figure(figure, "png"))
    (output_directory / f"{stem}.svg").write_bytes(svg := encode_figure(figure, "svg"))
    return build_data_uri(svg)


def build_data_uri(image: Figure | bytes) -> str:
    """Return a `data:` URI of a figure or an encoded SVG. Its bitmaps become the smaller WebP."""

    def convert_to_webp(match: re.Match[bytes]) -> bytes:
        pixels = matplotlib.image.imread(io.BytesIO(base64.b64decode(match[1])))
        buffer, options = io.BytesIO(), {"quality": 92, "method": 2}
        matplotlib.image.imsave(buffer, pixels, format="webp", pil_kwargs=options)
        return b'href="data:image/webp;base64,' + base64.b64encode(buffer.getvalue())

    svg = image if isinstance(image, bytes) else encode_figure(image, "svg")
    svg = re.sub(rb'href="data:image/png;base64,([\w\s+/=]+)(?="[^<>]*/>)', convert_to_webp, svg)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
