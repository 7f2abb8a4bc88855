//! One emulated machine, and the shell on its serial port.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::cable::Cable;
use super::image::Image;

/// The longest that booting, or one command, may take.
const PATIENCE: Duration = Duration::from_secs(300);
/// What the guest's init prints after each command, before its exit status.
const STATUS_MARK: &str = "guest-status ";

pub(super) struct Guest {
    qemu: Child,
    input: ChildStdin,
    lines: Receiver<String>,
    /// The file that takes the kernel's messages.
    console: PathBuf,
}

/// How a command ended in a guest.
pub(super) struct Finished {
    pub status: u8,
    /// Its stdout and its stderr.
    pub output: String,
}

impl Guest {
    /// Starts guest 1 or 2, with an interface on each cable. Call [`Self::finish`] next.
    pub(super) fn boot(
        number: u8,
        image: &Image,
        cables: [&Cable; 2],
        logs: &Path,
    ) -> Result<Self> {
        let console = logs.join(format!("n{number}-console.log"));
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-m", "1024", "-nodefaults", "-no-reboot"]);
        qemu.args(["-display", "none"]);
        qemu.arg("-kernel").arg(&image.kernel);
        qemu.arg("-initrd").arg(&image.initramfs);
        qemu.arg("-append");
        qemu.arg(format!("console=ttyS0 quiet panic=-1 guest={number}"));
        qemu.args(["-serial", &format!("file:{}", console.display())]);
        qemu.args(["-serial", "stdio"]);
        for (place, cable) in cables.iter().enumerate() {
            let socket = cable.socket.display();
            let mac = format!("52:54:00:00:0{place}:0{number}");
            qemu.arg("-netdev");
            qemu.arg(format!(
                "stream,id=c{place},addr.type=unix,addr.path={socket}"
            ));
            qemu.arg("-device");
            qemu.arg(format!("virtio-net-pci,netdev=c{place},romfile=,mac={mac}"));
        }
        let started = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut qemu = started.context("cannot start qemu-system-x86_64")?;

        let input = qemu.stdin.take().context("QEMU has no stdin")?;
        let output = qemu.stdout.take().context("QEMU has no stdout")?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                sender.send(String::from_utf8_lossy(&line).into()).ok();
            }
        });
        Ok(Self {
            qemu,
            input,
            lines,
            console,
        })
    }

    /// Gives the guest's shell one line.
    pub(super) fn start(&mut self, command: &str) -> Result<()> {
        Ok(writeln!(self.input, "{command}")?)
    }

    /// Waits until the guest has booted, or has run the line that it was given.
    pub(super) fn finish(&mut self) -> Result<Finished> {
        let deadline = Instant::now() + PATIENCE;
        let mut output = String::new();
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let line = self.lines.recv_timeout(left).with_context(|| {
                let console = self.console.display();
                format!("the guest stopped answering; see {console}\n{output}")
            })?;
            if let Some(status) = line.strip_prefix(STATUS_MARK) {
                let status = status.trim().parse()?;
                return Ok(Finished { status, output });
            }
            output += &line;
            output.push('\n');
        }
    }

    /// Runs a line that has to succeed, and gives its output.
    pub(super) fn run(&mut self, command: &str) -> Result<String> {
        self.start(command)?;
        let Finished { status, output } = self.finish()?;
        ensure!(status == 0, "`{command}` ended with {status}:\n{output}");
        Ok(output)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.qemu.kill().ok();
        self.qemu.wait().ok();
    }
}
