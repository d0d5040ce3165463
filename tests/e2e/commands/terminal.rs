//! A command on a pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use rustix::{
    fs::{Mode, OFlags},
    process::{Pid, kill_process},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
};
use tokio::{process::Child, time::timeout};

use super::*;

pub struct Terminal {
    child: Child,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
    /// How much of the output `sees` has already consumed.
    passed: usize,
}

impl Shell {
    pub fn on_terminal(&self, line: &str) -> Terminal {
        let keyboard = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let name = ptsname(&keyboard, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let side = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        let child = self.command(&format!("exec {line}")).stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();

        let mut output = keyboard.try_clone().unwrap();
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let shown = screen.clone();
        let reader = thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut chunk) {
                shown.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Terminal { child, keyboard, screen, reader, passed: 0 }
    }
}

impl Terminal {
    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).replace("\r\n", "\n")
    }

    /// Waits until this is shown, after what was seen before.
    pub async fn sees(&mut self, text: &str) -> &mut Self {
        until(&format!("the terminal shows {text:?}"), async || {
            let has_ended = self.reader.is_finished();
            let screen = self.screen();
            let found = screen[self.passed..].find(text);
            assert!(found.is_some() || !has_ended, "it has ended without {text:?}:\n{screen}");
            found.inspect(|start| self.passed += start + text.len()).is_some()
        })
        .await;
        self
    }

    pub async fn answers(&mut self, question: &str, line: &str) {
        writeln!(self.sees(question).await.keyboard, "{line}").unwrap();
    }

    /// Interrupts the command, as Ctrl-C does.
    pub fn interrupt(&self) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    }

    /// Checks the exit code, and gives all that was shown.
    pub async fn ends(mut self, code: i32) -> String {
        let status = timeout(PATIENCE, self.child.wait()).await.unwrap_or_else(|_| panic!("{}", self.screen()));
        until("all is read", async || self.reader.is_finished()).await;
        assert_eq!(status.unwrap().code(), Some(code), "{}", self.screen());
        self.screen()
    }
}
