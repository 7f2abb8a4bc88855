//! Reads a process's Python stack with py-spy, which neither stops the process nor attaches to it.

use std::io::{self, ErrorKind};
use std::process::Stdio;
use std::time::Duration;

use fleet_proto::gap::Kind;
use fleet_proto::stack::Frame;
use fleet_proto::{Gap, text};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(10);
const MOST_OUTPUT_BYTES: u64 = 8 << 20;
const MOST_ERROR_BYTES: u64 = 64 << 10;
const MOST_FRAMES: usize = 96;
const MOST_NAME_CHARS: usize = 160;
/// How py-spy begins to say that the system would not let it read the process.
const REFUSAL: &str = "Permission Denied";

#[derive(Deserialize)]
struct Thread {
    thread_name: Option<String>,
    frames: Vec<ThreadFrame>,
}

#[derive(Deserialize)]
struct ThreadFrame {
    name: String,
    filename: String,
    /// The path from the top of its package, which is the same wherever that is installed.
    short_filename: Option<String>,
    line: i64,
}

/// The frames of the process's main thread, the innermost first.
pub(super) async fn main_stack(pid: u32) -> Result<Vec<Frame>, Gap> {
    match timeout(DEADLINE, dump(pid)).await {
        Ok(Ok(outcome)) => parse(&outcome?),
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => Err(Gap::new(Kind::NoPySpy, "")),
        Ok(Err(error)) => Err(Gap::new(Kind::PySpyFailed, error)),
        Err(_) => Err(Gap::new(Kind::PySpyFailed, "it did not end in time")),
    }
}

/// The outer error is one in running py-spy, and the inner one is its own.
async fn dump(pid: u32) -> io::Result<Result<Vec<u8>, Gap>> {
    // It is found on this process's PATH. Nothing of the job's decides what is run.
    let mut command = Command::new("py-spy");
    command
        .args(["dump", "--json", "--nonblocking", "--pid", &pid.to_string()])
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn()?;
    let (output, errors) = tokio::try_join!(
        read_all(child.stdout.take(), MOST_OUTPUT_BYTES),
        read_all(child.stderr.take(), MOST_ERROR_BYTES),
    )?;
    if child.wait().await?.success() {
        return Ok(Ok(output));
    }
    let errors = String::from_utf8_lossy(&errors);
    Ok(Err(if errors.contains(REFUSAL) {
        Gap::new(Kind::NoRightToTrace, "")
    } else {
        Gap::new(Kind::PySpyFailed, errors.lines().next().unwrap_or(""))
    }))
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(most_bytes).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

fn parse(json: &[u8]) -> Result<Vec<Frame>, Gap> {
    let failure = |reason| Gap::new(Kind::PySpyFailed, reason);
    let threads: Vec<Thread> =
        serde_json::from_slice(json).map_err(|_| failure("its output is in an unknown form"))?;
    let is_main = |thread: &&Thread| thread.thread_name.as_deref() == Some("MainThread");
    // Threads have names only once `threading` is imported. The oldest is listed last.
    let main = threads.iter().find(is_main).or(threads.last());
    let main = main.filter(|main| !main.frames.is_empty());
    let main = main.ok_or_else(|| failure("the process was running no Python code"))?;
    Ok(main.frames.iter().take(MOST_FRAMES).map(frame).collect())
}

fn frame(frame: &ThreadFrame) -> Frame {
    let file = frame.short_filename.as_ref().unwrap_or(&frame.filename);
    Frame {
        function: text::printable(&text::shorten(&frame.name, MOST_NAME_CHARS)),
        file: text::printable(&text::shorten(file, MOST_NAME_CHARS)),
        line: frame.line.try_into().unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn thread(name: Option<&str>, function: &str, depth: usize) -> Value {
        let frame = json!({
            "name": function, "filename": "/opt/job/train.py", "short_filename": "train.py",
            "line": 4, "locals": null,
        });
        json!({ "pid": 7, "thread_name": name, "frames": vec![frame; depth] })
    }

    fn stack_of(threads: &[Value]) -> Result<Vec<Frame>, Gap> {
        parse(json!(threads).to_string().as_bytes())
    }

    #[test]
    fn the_main_thread_is_known_by_its_name_or_else_by_its_place() {
        let named = [
            thread(Some("MainThread"), "train", 1),
            thread(Some("Thread-1"), "beat", 1),
        ];
        let expected = Frame {
            function: "train".into(),
            file: "train.py".into(),
            line: 4,
        };
        assert_eq!(stack_of(&named).unwrap(), [expected]);
        let nameless = [thread(None, "beat", 1), thread(None, "train", 1)];
        assert_eq!(stack_of(&nameless).unwrap()[0].function, "train");
        assert_eq!(stack_of(&[]).unwrap_err().kind(), Kind::PySpyFailed);
    }

    #[test]
    fn a_stack_is_bounded_and_printable() {
        let function = format!("\x1b[2J{}", "f".repeat(1000));
        let frames = stack_of(&[thread(None, &function, 1000)]).unwrap();
        assert_eq!(frames.len(), MOST_FRAMES);
        assert!(frames[0].function.starts_with(" [2Jf"));
        assert_eq!(frames[0].function.len(), MOST_NAME_CHARS + "...".len());
    }

    #[test]
    fn damaged_output_gives_a_stack_or_a_gap() {
        let whole = json!([thread(None, "train", 3)]).to_string().into_bytes();
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] = random.u8(..);
            match parse(&damaged) {
                Ok(frames) => assert!((1..=3).contains(&frames.len()), "seed {seed}"),
                Err(gap) => assert_eq!(gap.kind(), Kind::PySpyFailed, "seed {seed}"),
            }
        }
    }
}
