//! A pipe for a node's stderr whose reader can stop reading, as a log collector that hangs does.

use std::{
    fs::File,
    io::{self, PipeWriter, Read, Write},
    sync::{Arc, Condvar, Mutex},
    thread,
};

pub(super) struct LogPipe {
    is_reading: Arc<(Mutex<bool>, Condvar)>,
}

impl LogPipe {
    /// Copies what is written to the returned end into `file`.
    pub(super) fn to(mut file: File) -> (Self, PipeWriter) {
        let (mut reader, writer) = io::pipe().unwrap();
        let is_reading = Arc::new((Mutex::new(true), Condvar::new()));
        let gate = is_reading.clone();
        thread::spawn(move || {
            let mut chunk = vec![0; 1 << 16];
            while let Ok(length @ 1..) = reader.read(&mut chunk) {
                file.write_all(&chunk[..length]).unwrap();
                drop(gate.1.wait_while(gate.0.lock().unwrap(), |is_reading| !*is_reading));
            }
        });
        (Self { is_reading }, writer)
    }

    pub(super) fn set_reading(&self, is_reading: bool) {
        *self.is_reading.0.lock().unwrap() = is_reading;
        self.is_reading.1.notify_one();
    }
}

impl Drop for LogPipe {
    fn drop(&mut self) {
        self.set_reading(true);
    }
}
