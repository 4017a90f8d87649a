"""Images a second, as an SVG."""

from html import escape

_LEFT, _FULL, _ROW = 250, 380, 20


def bars(rates: dict[str, dict[str, float]]) -> str:
    """Each workload has a scale of its own."""
    parts, y = [], 24
    for workload, servers in rates.items():
        y += _ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(workload)}</text>')
        for name, rate in servers.items():
            y += _ROW
            color = "#1764c0" if name.startswith("segserve") else "#a8adb5"
            width = round(rate / max(servers.values()) * _FULL)
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{width}" height="15" fill="{color}"/>',
                f'<text x="{_LEFT + width + 5}" y="{y}">{rate:.3g}</text>',
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 20}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="24" font-size="15">Images a second, at 4 clients</text>',
            *parts,
            "</svg>\n",
        ]
    )
