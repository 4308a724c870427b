//! Durations as flags give them.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let duration =
        text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    duration
        .filter(|duration| *duration <= LONGEST)
        .ok_or("expected a duration such as 90s or 15m, of at most 168h")
}
