//! The kernel's table as an SVG picture: a panel of bars for each kind of job.

pub(super) struct Bars {
    pub(super) group: &'static str,
    pub(super) shape: String,
    /// GFLOP/s: ours, PyTorch's, and the core's peak.
    pub(super) rates: [f64; 3],
    pub(super) ratio: f64,
}

const COLOURS: [&str; 3] = ["#1f6fb2", "#e08a3c", "#222"];
const NAMES: [&str; 3] = ["ring-attention", "PyTorch", "f32 FMA peak"];
/// In pixels: the room for labels and for the title, a panel's width, and a row's height.
const LEFT: f64 = 130.0;
const TOP: f64 = 80.0;
const PANEL: f64 = 250.0;
const ROW: f64 = 34.0;

pub(super) fn draw(all: &[Bars]) -> String {
    let groups = all.iter().take_while(|bars| bars.shape == all[0].shape).count().max(1);
    let bottom = TOP + ROW * all.len().div_ceil(groups) as f64;
    let most = all.iter().flat_map(|bars| bars.rates).fold(1.0, f64::max);
    let (scale, tick) = ((PANEL - 30.0) / most, (most / 100.0).round().max(1.0) * 25.0);

    let text = |x: f64, y: f64, anchor: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
    };
    let bar = |[x, y, width, height]: [f64; 4], colour: &str| {
        format!(
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height}" fill="{colour}"/>"#
        )
    };
    let (width, height) = (LEFT + PANEL * groups as f64, bottom + 28.0);
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12">"#
        ),
        bar([0.0, 0.0, width, height], "#fff"),
        text(
            10.0,
            24.0,
            "start",
            "GFLOP/s on one thread, by tokens × heads / K/V heads × head size",
        ),
    ];
    for (index, (name, colour)) in NAMES.into_iter().zip(COLOURS).enumerate() {
        let x = width - 350.0 + 120.0 * index as f64;
        let size = if index == 2 { 2.0 } else { 12.0 };
        parts.extend([
            bar([x - size, 14.0, size, 12.0], colour),
            text(x + 6.0, 24.0, "start", name),
        ]);
    }
    for (index, Bars { group, shape, rates, ratio }) in all.iter().enumerate() {
        let (x, y) = (LEFT + PANEL * (index % groups) as f64, TOP + ROW * (index / groups) as f64);
        if index < groups {
            parts.push(text(x, TOP - 16.0, "start", group));
            for value in (0..=(most / tick) as u32).map(|step| f64::from(step) * tick) {
                parts.push(bar([x + value * scale, TOP - 6.0, 1.0, bottom - TOP + 6.0], "#ddd"));
                parts.push(text(x + value * scale, bottom + 16.0, "middle", &value.to_string()));
            }
        }
        if index % groups == 0 {
            parts.push(text(LEFT - 8.0, y + 16.0, "end", shape));
        }
        parts.extend([
            bar([x, y, rates[0] * scale, 12.0], COLOURS[0]),
            bar([x, y + 12.0, rates[1] * scale, 12.0], COLOURS[1]),
            bar([x + rates[2] * scale, y, 2.0, 24.0], COLOURS[2]),
            format!(
                r##"<g fill="#fff" font-size="10">{}</g>"##,
                text(x + rates[0] * scale - 3.0, y + 10.0, "end", &format!("{ratio:.2}×"))
            ),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}
