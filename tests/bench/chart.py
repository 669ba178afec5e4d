"""Draws KL divergence against file size as SVG: a panel for each model, with a logarithmic axis for KL."""

import math

PANEL_WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 300, 290, 48, 22, 58, 44
COLORS = {"llama.cpp": "#c2570c", "qpack": "#1d63c9"}


def text(x, y, words, anchor="middle", style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {style}>{words}</text>'


def round_numbers(low, high, mantissas):
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [m * 10**power for power in powers for m in mantissas if low <= m * 10**power <= high]


def panel(left, title, lines):
    """`lines` has, for each tool, its points: megabytes, KL and a label."""
    sizes, kls, _ = zip(*(point for points in lines.values() for point in points), strict=True)
    margin = (max(sizes) - min(sizes)) / 6
    least, most, lowest, highest = min(sizes) - margin, max(sizes) + margin, min(kls) / 1.5, max(kls) * 1.8
    start, end, floor = left + LEFT, left + PANEL_WIDTH - RIGHT, HEIGHT - BOTTOM

    def place(size, kl):
        return (
            start + (end - start) * (size - least) / (most - least),
            floor - (floor - TOP) * math.log(kl / lowest) / math.log(highest / lowest),
        )

    yield text((start + end) / 2, TOP - 12, title, style='font-weight="600"')
    yield text((start + end) / 2, HEIGHT - 8, "file, MB")
    for kl in round_numbers(lowest, highest, (1, 3)):
        y = place(least, kl)[1]
        yield f'<path d="M{start} {y:.0f}H{end}" stroke="#e1e4e8"/>' + text(start - 6, y + 4, f"{kl:g}", "end")
    step = round_numbers((most - least) / 5, most - least, (1, 2, 5))[0]
    for tick in range(math.ceil(least / step), math.floor(most / step) + 1):
        yield text(place(tick * step, lowest)[0], floor + 16, f"{tick * step:g}")
    yield f'<path d="M{start} {floor}H{end}" stroke="#8b949e"/>'
    for tool, points in lines.items():
        places = [(*place(size, kl), label) for size, kl, label in sorted(points)]
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y, _ in places)
        yield f'<polyline points="{corners}" fill="none" stroke="{COLORS[tool]}" stroke-width="2"/>'
        for x, y, label in places:
            yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{COLORS[tool]}"/>'
            if label:
                yield text(x + 14, y - 9, label, style=f'fill="{COLORS[tool]}" font-size="10"')


def draw(path, caption, panels):
    width = PANEL_WIDTH * len(panels)
    legend = " and ".join(f'<tspan fill="{color}" font-weight="600">{tool}</tspan>' for tool, color in COLORS.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" viewBox="0 0 {width} {HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#1c2128">',
        f'<rect width="{width}" height="{HEIGHT}" fill="#fff"/>',
        text(12, 20, f"{legend}: {caption}", "start"),
        *(part for i, (title, lines) in enumerate(panels.items()) for part in panel(i * PANEL_WIDTH, title, lines)),
        "</svg>\n",
    ]
    path.write_text("\n".join(parts), encoding="utf-8")
