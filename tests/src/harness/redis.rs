//! A real `redis-server`, which keeps nothing on disk.

use std::process::Stdio;

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use super::{refusing_port, until};

pub struct Redis {
    pub port: u16,
    child: Option<Child>,
}

impl Redis {
    pub async fn start() -> Self {
        let mut redis = Self { port: refusing_port().1.port(), child: None };
        redis.start_again().await;
        redis
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub async fn kill(&mut self) {
        self.child.take().unwrap().kill().await.unwrap();
    }

    pub async fn start_again(&mut self) {
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &self.port.to_string()]);
        let child = command.current_dir(std::env::temp_dir()).stdout(Stdio::null()).kill_on_drop(true).spawn();
        self.child = Some(child.expect("the tests need redis-server on the PATH; tests/run.sh installs it"));
        until("Redis listens", async || TcpStream::connect(("127.0.0.1", self.port)).await.is_ok()).await;
    }

    async fn send(&self, line: &str) -> (String, BufReader<TcpStream>) {
        let mut connection = BufReader::new(TcpStream::connect(("127.0.0.1", self.port)).await.unwrap());
        connection.write_all(format!("{line}\r\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        connection.read_line(&mut reply).await.unwrap();
        (reply, connection)
    }

    /// Sends a command that Redis answers with OK, and gives the connection.
    pub async fn command(&self, line: &str) -> BufReader<TcpStream> {
        let (reply, connection) = self.send(line).await;
        assert_eq!(reply, "+OK\r\n");
        connection
    }

    /// Sends a command that Redis answers with a number.
    pub async fn number(&self, line: &str) -> usize {
        let (reply, _) = self.send(line).await;
        reply.trim_matches([':', '\r', '\n']).parse().expect(&reply)
    }

    pub async fn keys(&self) -> usize {
        self.number("DBSIZE").await
    }
}
