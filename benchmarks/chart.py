"""Throughput as a share of the limit, as an SVG."""

from html import escape

_LEFT, _FULL, _ROW = 230, 240, 20


def bars(shares: dict[str, dict[str, float]]) -> str:
    parts, y = [], 34
    for workload, servers in shares.items():
        y += _ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(workload)}</text>')
        for name, share in servers.items():
            y += _ROW
            color, width = (
                "#1764c0" if name.startswith("segserve") else "#a8adb5",
                round(share * _FULL),
            )
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{width}" height="15" fill="{color}"/>',
                f'<text x="{_LEFT + width + 5}" y="{y}">{share:.0%}</text>',
            ]
    limit = _LEFT + _FULL
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 20}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="24" font-size="15">Images a second at 4 clients, as a share of the limit</text>',
            f'<path d="M{limit} 50V{y + 8}" stroke="#ccc" stroke-dasharray="4"/>',
            f'<text x="{limit}" y="44" text-anchor="middle" fill="#666">limit</text>',
            *parts,
            "</svg>\n",
        ]
    )
