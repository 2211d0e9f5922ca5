//! How a process on an emulated network talks to the one that made it, in lines of text.
//!
//! `disturb` says that the warm-up is over, and starts the faults. `counts` is answered in JSON.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, bail};

use super::emulator::{Counts, Emulator};

const DISTURB: &str = "disturb";
const COUNTS: &str = "counts";

/// Obeys `input` until it ends. A fault that could not be played is an error, so that it does not
/// pass for one that was survived.
pub fn serve(emulator: &Emulator, input: impl BufRead, mut output: impl Write) -> Result<()> {
    thread::scope(|scope| {
        let (running, over) = mpsc::channel();
        let (mut over, mut faults) = (Some(over), None);
        for line in input.lines() {
            match line?.as_str() {
                DISTURB => {
                    if let Some(over) = over.take() {
                        faults = Some(scope.spawn(move || emulator.disturb(&over)));
                    }
                }
                COUNTS => writeln!(output, "{}", serde_json::to_string(&emulator.counts()?)?)?,
                other => bail!("the emulator knows {DISTURB} and {COUNTS}, not {other:?}"),
            }
        }
        drop(running);
        faults.map_or(Ok(()), |faults| faults.join().expect("faults do not panic"))
    })
}

/// The other end of [`serve`].
pub struct Client(pub UnixStream);

impl Client {
    /// Only the first call has an effect.
    pub fn disturb(&self) -> Result<()> {
        Ok(writeln!(&self.0, "{DISTURB}")?)
    }

    pub fn counts(&self) -> Result<Option<Counts>> {
        writeln!(&self.0, "{COUNTS}")?;
        let mut answer = String::new();
        if BufReader::new(&self.0).read_line(&mut answer)? == 0 {
            bail!("the emulated network has failed");
        }
        Ok(serde_json::from_str(&answer)?)
    }
}
