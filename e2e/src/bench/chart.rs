//! Draws how many VMs run over time, as SVG.

use super::stage::last;

const PANEL: f64 = 380.0;
const PLOT: (f64, f64) = (310.0, 170.0);
const OWN: &str = "#0b62c4";
const FLOOR: &str = "#777";

/// One plot: the second at which each VM ran, in order, for the manager and for the bare script.
pub struct Panel {
    pub title: &'static str,
    pub own: Vec<f64>,
    pub floor: Vec<f64>,
}

pub fn draw(panels: &[Panel]) -> String {
    let width = PANEL * panels.len() as f64;
    let drawn = panels.iter().zip(0..).map(|(panel, index)| {
        let left = 45.0 + PANEL * f64::from(index);
        format!("<g transform=\"translate({left} 40)\">\n{}</g>\n", panel.draw())
    });
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"245\" \
         font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        drawn.collect::<String>()
    )
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(
        "<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\" fill=\"{colour}\">{words}</text>\n"
    )
}

fn line(path: &str, colour: &str, width: u8) -> String {
    format!("<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\"/>\n")
}

impl Panel {
    fn draw(&self) -> String {
        let ((width, height), count) = (PLOT, self.own.len() as f64);
        let seconds = (last(&self.own).max(last(&self.floor)) / 10.0).ceil() * 10.0;
        let mut parts =
            vec![text(0.0, -18.0, "start", "black", &format!("VMs running, {}", self.title))];
        for share in [0.0, 0.5, 1.0] {
            let y = height * (1.0 - share);
            parts.push(line(&format!("M0 {y}H{width}"), "#ddd", 1));
            parts.push(text(-8.0, y + 4.0, "end", "black", &format!("{}", count * share)));
            parts.push(text(
                width * share,
                height + 20.0,
                "middle",
                "black",
                &format!("{} s", seconds * share),
            ));
        }
        for (ends, colour, name, y) in
            [(&self.floor, FLOOR, "Bare script", 38.0), (&self.own, OWN, "CAPVE", 20.0)]
        {
            let steps = ends.iter().zip(1..).map(|(end, running)| {
                format!(
                    "H{:.1}V{:.1}",
                    width * end / seconds,
                    height * (1.0 - f64::from(running) / count)
                )
            });
            parts.push(line(&format!("M0 {height}{}", steps.collect::<String>()), colour, 2));
            parts.push(text(6.0, y, "start", colour, &format!("{name}: {:.1} s", last(ends))));
        }
        parts.concat()
    }
}
