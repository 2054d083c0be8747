//! Reads a cron schedule as a Kubernetes CronJob does.
//!
//! croner finds the dates, but reads some of a CronJob's forms differently or not at all. So each of those is spelled
//! out as a plain list first. The rest, such as `L` and `5#2`, reaches croner as it was written.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, bail, ensure};
use croner::Cron;

pub(super) enum Schedule {
    Calendar(Box<Cron>),
    Every(Duration),
    /// A field is an empty list. croner would search through millions of times before it gave up.
    Never,
}

/// The search for a date that never comes, such as 30 February, ends with these years.
const YEARS: &str = "1970-2199";

struct Field {
    first: usize,
    last: usize,
    /// The names of the values, from the first.
    names: &'static [&'static str],
}

const SECOND_OR_MINUTE: Field = Field { first: 0, last: 59, names: &[] };
const HOUR: Field = Field { first: 0, last: 23, names: &[] };
const DAY: Field = Field { first: 1, last: 31, names: &[] };
const MONTH: Field = Field {
    first: 1,
    last: 12,
    names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
};
const WEEKDAY: Field = Field { first: 0, last: 6, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] };

/// Splits off the zone that a schedule may begin with.
pub(super) fn split_zone(schedule: &str) -> (Option<&str>, &str) {
    let schedule = schedule.trim();
    let Some(rest) = schedule.strip_prefix("TZ=").or(schedule.strip_prefix("CRON_TZ=")) else {
        return (None, schedule);
    };
    let (zone, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    (Some(zone), rest.trim())
}

pub(super) fn parse(schedule: &str) -> anyhow::Result<Schedule> {
    if let Some(interval) = schedule.strip_prefix("@every ") {
        let seconds =
            whole_seconds(interval).with_context(|| format!("{interval:?} is not a duration such as 1h30m"))?;
        return Ok(Schedule::Every(Duration::from_secs(seconds.max(1))));
    }
    let fields = match schedule.to_ascii_lowercase().as_str() {
        "@yearly" | "@annually" => "0 0 1 1 *",
        "@monthly" => "0 0 1 * *",
        "@weekly" => "0 0 * * 0",
        "@daily" | "@midnight" => "0 0 * * *",
        "@hourly" => "0 * * * *",
        other if other.starts_with('@') => bail!("{schedule} is not a known descriptor"),
        _ => schedule,
    };
    let fields = Vec::from_iter(fields.split_whitespace());
    let [second, minute, hour, day, month, weekday, year] = match fields[..] {
        [minute, hour, day, month, weekday] => ["0", minute, hour, day, month, weekday, YEARS],
        [second, minute, hour, day, month, weekday] => [second, minute, hour, day, month, weekday, YEARS],
        _ => fields[..].try_into().ok().with_context(|| format!("it has {} fields in place of five", fields.len()))?,
    };
    let (second, minute) = (SECOND_OR_MINUTE.spell_out(second), SECOND_OR_MINUTE.spell_out(minute));
    let (hour, day, month) = (HOUR.spell_out(hour), DAY.spell_out(day), MONTH.spell_out(month));
    // To croner a leading `+` means that both days must match, while a CronJob takes it for the sign of a number.
    let (both, weekday) = weekday.strip_prefix('+').map_or(("", weekday), |rest| ("+", rest));
    let is_signed = !both.is_empty() && weekday.starts_with(|first: char| first.is_ascii_digit());
    let is_cron_jobs =
        fields.len() == 5 && weekday.split(',').all(|item| item.is_empty() || WEEKDAY.item(item).is_some());
    ensure!(
        !(is_signed && is_cron_jobs && day != "*"),
        "+{weekday} is ambiguous; drop the + if either day may match, or name the weekday, as in +MON, if both must"
    );
    let weekday = WEEKDAY.spell_out(weekday);
    let cron = format!("{second} {minute} {hour} {day} {month} {both}{weekday} {year}").parse()?;
    let is_empty = [second, minute, hour, month].iter().any(|field| field == ",");
    Ok(if is_empty { Schedule::Never } else { Schedule::Calendar(Box::new(cron)) })
}

/// One item of a field's list.
struct Item {
    values: Vec<usize>,
    /// Whether it leaves the field unrestricted. `*/1` does, but `*/2` and a range of all values do not.
    is_any: bool,
}

impl Field {
    /// Only an unrestricted field becomes `*`, because two restricted days match if either does.
    fn spell_out(&self, list: &str) -> String {
        let (mut values, mut others, mut is_any) = (BTreeSet::new(), Vec::new(), false);
        for text in list.split(',').filter(|text| !text.is_empty()) {
            match self.item(text) {
                Some(item) => {
                    values.extend(item.values);
                    is_any |= item.is_any;
                }
                None => others.push(text.to_owned()),
            }
        }
        if is_any && others.is_empty() {
            return "*".into();
        }
        let items = Vec::from_iter(values.iter().map(usize::to_string).chain(others));
        if items.is_empty() { ",".into() } else { items.join(",") }
    }

    /// It gives `None` for what a CronJob would refuse.
    fn item(&self, text: &str) -> Option<Item> {
        let (range, step) = match text.split_once('/') {
            Some((range, step)) => (range, Some(step.parse().ok().filter(|step| *step > 0)?)),
            None => (text, None),
        };
        let (from, to) = range.split_once('-').map_or((range, None), |(from, to)| (from, Some(to)));
        let is_wildcard = matches!(from, "*" | "?");
        let (from, to) = match (to, step) {
            _ if is_wildcard => (self.first, self.last),
            (Some(to), _) => (self.value(from)?, self.value(to)?),
            (None, Some(_)) => (self.value(from)?, self.last),
            (None, None) => (self.value(from)?, self.value(from)?),
        };
        let step = step.unwrap_or(1);
        (from <= to).then(|| Item { values: (from..=to).step_by(step).collect(), is_any: is_wildcard && step == 1 })
    }

    fn value(&self, text: &str) -> Option<usize> {
        let named = self.names.iter().position(|name| name.eq_ignore_ascii_case(text));
        let value = named.map(|position| self.first + position).or_else(|| text.parse().ok());
        value.filter(|value| (self.first..=self.last).contains(value))
    }
}

/// Reads a duration as Go writes it, and rounds it down. A negative one counts as zero.
fn whole_seconds(duration: &str) -> Option<u64> {
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let mut rest = duration.strip_prefix(['+', '-']).unwrap_or(duration);
    if rest == "0" {
        return Some(0);
    }
    let mut nanoseconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|character| !is_numeric(character))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let unit = match unit {
            "ns" => 1.0,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        nanoseconds += (number.parse::<f64>().ok()? * unit).round();
        if tail.is_empty() {
            let seconds = if duration.starts_with('-') { 0 } else { (nanoseconds / 1e9) as u64 };
            return (nanoseconds <= i64::MAX as f64).then_some(seconds);
        }
        rest = tail;
    }
}
