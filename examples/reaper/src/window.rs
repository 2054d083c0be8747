//! A daily span of time, which may run past midnight.

use std::str::FromStr;

use jiff::civil::Time;

#[derive(Debug, Clone, Copy)]
pub struct Window {
    from: Time,
    to: Time,
}

impl Window {
    pub fn contains(self, time: Time) -> bool {
        if self.from < self.to { self.from <= time && time < self.to } else { self.from <= time || time < self.to }
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = |text: &str| Time::strptime("%H:%M", text.trim()).ok();
        match text.split_once('-').and_then(|(from, to)| time(from).zip(time(to))) {
            Some((from, to)) if from != to => Ok(Self { from, to }),
            _ => Err("a window is two different times of day, such as 22:00-06:00".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_includes_its_start_and_may_span_midnight() {
        let hours = |text: &str| {
            let window: Window = text.parse().unwrap();
            (0..24).filter(|&hour| window.contains(Time::constant(hour, 0, 0, 0))).collect::<Vec<_>>()
        };
        assert_eq!(hours("09:00-11:00"), [9, 10]);
        assert_eq!(hours("22:00-02:00"), [0, 1, 22, 23]);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "22:00", "22-06", "25:00-06:00", "22:00-22:00", "10pm-6am"] {
            assert!(text.parse::<Window>().is_err(), "{text}");
        }
    }
}
