//! `cargo simulate`, as a program.

use std::process::{Command, Output};

fn simulate(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments.split(' ')).output().unwrap()
}

fn printed(arguments: &str) -> String {
    let output = simulate(arguments);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn a_seed_gives_the_same_trace_in_another_process() {
    for arguments in ["--from 3 --trace", "--shard --clusters --from 3 --trace"] {
        let trace = printed(arguments);
        assert!(trace.lines().count() > 1000);
        assert!(trace == printed(arguments));
    }
}

#[test]
fn the_last_line_sums_up_and_its_digest_is_of_the_traces() {
    let last = |arguments| printed(arguments).lines().last().unwrap().to_owned();
    let (line, other) = (last("--from 1 --seeds 2"), last("--from 2 --seeds 2"));
    let ["2", "seeds,", faults, "faults,", "0", "violations,", "digest", digest] = Vec::from_iter(line.split(' '))[..]
    else {
        panic!("{line}")
    };
    assert!(faults.parse::<u64>().unwrap() > 0);
    assert!(!other.ends_with(digest));
    assert_eq!(last("--from 1 --seeds 2"), line);
}

#[test]
fn seeds_beyond_the_last_are_refused() {
    let output = simulate("--from 18446744073709551615 --seeds 2");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("beyond the last seed"));
}
