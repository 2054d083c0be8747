//! Child processes that cannot outlive the test, however it ends.

use std::{
    fs::File,
    io::Write,
    os::unix::{
        fs::{FileExt, PermissionsExt},
        process::CommandExt,
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;

/// A shell that runs a command when this process ends. It waits on a pipe, which closes even on SIGKILL.
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// `script` finds `argument` in `$1`.
    pub fn start(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> anyhow::Result<Self> {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("read -r _ || {{ {script}; }}")).arg("watchdog").arg(argument);
        // In a group of its own, it is spared the Ctrl-C that ends the test.
        Ok(Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?))
    }
}

/// Calls the command off.
impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.stdin.as_mut().map(|pipe| writeln!(pipe));
        let _ = self.0.wait();
    }
}

/// A temporary folder that goes also when this process is killed, or keeps it in a static.
pub(crate) struct Scratch {
    folder: TempDir,
    _janitor: Watchdog,
}

impl Scratch {
    pub fn new() -> anyhow::Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("reconcilia-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
        Ok(Self { _janitor: Watchdog::start(r#"sleep 1; rm -rf -- "$1""#, folder.path())?, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// A running program, with its output kept. It is killed when this is dropped, or the test's process is killed.
pub struct Process {
    /// The watchdog goes as soon as the child is reaped, since its id may then be given to another process.
    child: Mutex<(Child, Option<Watchdog>)>,
    output: [File; 2],
}

impl Process {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> anyhow::Result<Self> {
        let open = || anyhow::Ok(tempfile::Builder::new().append(true).tempfile()?.into_file());
        let output = [open()?, open()?];
        command.stdin(Stdio::null()).stdout(output[0].try_clone()?).stderr(output[1].try_clone()?).process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let process = Self { child: Mutex::new((child, None)), output };
        let watchdog = Watchdog::start(r#"kill -9 "$1""#, process.id().to_string())?;
        process.child.lock().1 = Some(watchdog);
        Ok(process)
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.lock().0.id()
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        read(&self.output[0])
    }

    /// What it has written to standard error so far.
    pub fn stderr(&self) -> String {
        read(&self.output[1])
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        let (child, watchdog) = &mut *self.child.lock();
        child.try_wait().ok().flatten().inspect(|_| *watchdog = None)
    }

    /// Sends a signal such as `TERM`.
    pub fn signal(&self, name: &str) -> anyhow::Result<()> {
        ensure!(self.status().is_none(), "the process has ended:\n{}", self.stderr());
        let sent =
            Command::new("sh").args(["-c", r#"kill -s "$1" "$2""#, "kill", name, &self.id().to_string()]).status()?;
        ensure!(sent.success(), "cannot send the signal {name}");
        Ok(())
    }

    /// Waits for it to end.
    pub async fn exited(&self) -> anyhow::Result<ExitStatus> {
        crate::eventually("the process has ended", async || Ok(self.status().is_some())).await?;
        self.status().context("the process has not ended")
    }
}

fn read(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("cannot measure a process's output").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("cannot read a process's output");
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Drop for Process {
    fn drop(&mut self) {
        let (child, watchdog) = self.child.get_mut();
        let _ = child.kill();
        *watchdog = None;
        let _ = child.wait();
    }
}
