use super::*;

const DATE: Timestamp = Timestamp::UNIX_EPOCH;
const SECOND: Duration = Duration::from_secs(1);

/// Up to three ticks after `from`, in UTC.
fn ticks_after(from: &str, schedule: &str, zone: &str) -> String {
    let (period, start) = (Period::cron(schedule, zone).unwrap(), Instant::now());
    let date = |at: Instant| from.parse::<Timestamp>().unwrap() + (at - start);
    let ticks = std::iter::successors(period.first(start, start, date(start)), |&at| period.next(at, at, date(at)));
    Vec::from_iter(ticks.take(3).map(|at| date(at).strftime("%m-%d %H:%M").to_string())).join(", ")
}

/// They count from a Thursday, which is the first of its month.
fn ticks(schedule: &str) -> String {
    ticks_after("2026-01-01T00:00:00Z", schedule, "UTC")
}

#[test]
fn a_fixed_rate_skips_missed_ticks_and_keeps_its_beat() {
    let due = Instant::now();
    assert_eq!(Period::fixed_rate(10 * SECOND).next(due, due + 3 * SECOND, DATE), Some(due + 10 * SECOND));
    assert_eq!(Period::fixed_rate(10 * SECOND).next(due, due + 34 * SECOND, DATE), Some(due + 40 * SECOND));
    assert_eq!(Period::every(10 * SECOND).next(due, due + 34 * SECOND, DATE), Some(due + 44 * SECOND));
    assert!(Period::every(Duration::MAX).next(due, due, DATE).is_some());
}

#[test]
fn a_cron_jobs_forms_have_a_cron_jobs_meaning() {
    for (schedule, expected) in [
        ("? ? ? ? ?", "01-01 00:01, 01-01 00:02, 01-01 00:03"),
        ("10/25 * * * *", "01-01 00:10, 01-01 00:35, 01-01 01:10"),
        ("*/100000 ?/12 * * *", "01-01 12:00, 01-02 00:00, 01-02 12:00"),
        (",5,,+07, 0 * * *", "01-01 00:05, 01-01 00:07, 01-02 00:05"),
        ("0 0 1 fEb-Jun/2 *", "02-01 00:00, 04-01 00:00, 06-01 00:00"),
        ("0 0 * * mon/2", "01-02 00:00, 01-05 00:00, 01-07 00:00"),
        ("0 0 * * sun-sun", "01-04 00:00, 01-11 00:00, 01-18 00:00"),
        ("0 0 * * +1", "01-05 00:00, 01-12 00:00, 01-19 00:00"),
        ("@yearly", "01-01 00:00, 01-01 00:00, 01-01 00:00"),
        ("@monthly", "02-01 00:00, 03-01 00:00, 04-01 00:00"),
        ("@weekly", "01-04 00:00, 01-11 00:00, 01-18 00:00"),
        ("@midnight", "01-02 00:00, 01-03 00:00, 01-04 00:00"),
        ("@hourly", "01-01 01:00, 01-01 02:00, 01-01 03:00"),
        ("@every 1.5h10m", "01-01 01:40, 01-01 03:20, 01-01 05:00"),
        ("TZ=Asia/Tokyo 0 12 * * *", "01-01 03:00, 01-02 03:00, 01-03 03:00"),
        ("CRON_TZ=Asia/Tokyo  @daily", "01-01 15:00, 01-02 15:00, 01-03 15:00"),
    ] {
        assert_eq!(ticks(schedule), expected, "{schedule}");
    }
}

#[test]
fn either_day_may_match_unless_one_is_unrestricted() {
    let mondays = "01-05 00:00, 01-12 00:00, 01-19 00:00";
    for day in ["*", "?", "*/1", "3,*", "*,", ","] {
        assert_eq!(ticks(&format!("0 0 {day} * 1")), mondays, "{day}");
    }
    assert_eq!(ticks("0 0 9 * */1"), "01-09 00:00, 02-09 00:00, 03-09 00:00");
    assert_eq!(ticks("0 0 */2 * 5"), "01-02 00:00, 01-03 00:00, 01-05 00:00");
    assert_eq!(ticks("0 0 1-31 * 1"), "01-02 00:00, 01-03 00:00, 01-04 00:00");
}

#[test]
fn an_interval_is_rounded_down_to_seconds_and_is_at_least_one() {
    for (interval, seconds) in [("1900ms", 1), ("4.35m", 261), ("0", 1), ("-5m", 1), ("1\u{b5}s", 1), (".5m1s", 31)] {
        let (period, now) = (Period::cron(&format!("@every {interval}"), "UTC").unwrap(), Instant::now());
        assert_eq!(period.first(now, now, DATE), Some(now + seconds * SECOND), "{interval}");
    }
}

#[test]
fn forms_that_a_cron_job_lacks_work_too() {
    for (schedule, expected) in [
        ("30 5 * * * *", "01-01 00:05, 01-01 01:05, 01-01 02:05"),
        ("0 0 0 1 3 * 2026", "03-01 00:00"),
        ("0 0 L * *", "01-31 00:00, 02-28 00:00, 03-31 00:00"),
        ("0 0 3W * *", "01-02 00:00, 02-03 00:00, 03-03 00:00"),
        ("0 0 * * FRI#2", "01-09 00:00, 02-13 00:00, 03-13 00:00"),
        ("0 0 * * 7", "01-04 00:00, 01-11 00:00, 01-18 00:00"),
        ("0 0 * * SAT-SUN", "01-03 00:00, 01-04 00:00, 01-10 00:00"),
        ("0 0 13 * +FRI", "02-13 00:00, 03-13 00:00, 11-13 00:00"),
        ("@DAILY", "01-02 00:00, 01-03 00:00, 01-04 00:00"),
    ] {
        assert_eq!(ticks(schedule), expected, "{schedule}");
    }
}

#[test]
fn a_schedule_that_never_fires_has_no_tick() {
    for schedule in ["0 0 30 2 *", "0 0 31 4,6 ?", ", * * * *", "* , * * *", "* * * , *", "* * , * ,", "* * * * ,"] {
        assert_eq!(ticks(schedule), "", "{schedule}");
    }
}

#[test]
fn one_time_of_day_comes_once_when_the_clocks_change_and_other_schedules_follow_the_clock() {
    let spring = |schedule| ticks_after("2026-03-28T12:00:00Z", schedule, "Europe/Paris");
    assert_eq!(spring("0 9 * * *"), "03-29 07:00, 03-30 07:00, 03-31 07:00");
    assert_eq!(spring("30 2 * * *"), "03-29 01:00, 03-30 00:30, 03-31 00:30");
    assert_eq!(spring("30 1-3 * * *"), "03-29 00:30, 03-29 01:30, 03-29 23:30");
    let autumn = |schedule| ticks_after("2026-10-24T12:00:00Z", schedule, "Europe/Paris");
    assert_eq!(autumn("30 2 * * *"), "10-25 00:30, 10-26 01:30, 10-27 01:30");
    assert_eq!(autumn("30 2-3 * * *"), "10-25 00:30, 10-25 01:30, 10-25 02:30");
}

#[test]
fn a_bad_schedule_or_zone_is_named() {
    let bad = ["", "61 * * * *", "*,61 * * * *", "*/0 * * * *", "5-1 * * * *", "* * * *", "é * * * *", "0 0 1 * +1"];
    for schedule in bad.into_iter().chain(["@reboot", "@every 1d", "@every 5", "@every 9999999h", "TZ=UTC"]) {
        assert!(Period::cron(schedule, "UTC").unwrap_err().to_string().contains(&format!("{schedule:?}")));
    }
    for (schedule, zone) in [("* * * * *", "Mars/Olympus"), ("TZ=Mars/Olympus * * * * *", "UTC")] {
        assert!(Period::cron(schedule, zone).unwrap_err().to_string().contains("\"Mars/Olympus\""));
    }
}
