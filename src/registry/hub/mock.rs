//! A hub on loopback. Like the real one, it redirects small files to itself and weights to another server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ring::digest::{Context, SHA256};

use super::hash::{git_blob, hex};

pub fn sha256(contents: &str) -> String {
    digest(Context::new(&SHA256), contents)
}

fn digest(mut context: Context, contents: &str) -> String {
    context.update(contents.as_bytes());
    hex(context)
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<&'static str, String>,
    /// A status and an `X-Error-Code` for every request.
    pub refusal: Option<(u16, &'static str)>,
    /// How many transfers of weights break off half way.
    pub cuts: usize,
    pub corrupts: bool,
    pub ignores_ranges: bool,
    /// Each request's head, in lower case.
    pub requests: Vec<String>,
    closing: bool,
}

pub struct MockHub {
    pub address: SocketAddr,
    pub state: Arc<Mutex<State>>,
    servers: Vec<(SocketAddr, JoinHandle<()>)>,
}

impl MockHub {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, storage] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let serve = |listener: TcpListener| {
            let state = state.clone();
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten().take_while(|_| !state.lock().closing) {
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                    let answer = state.lock().answer(head.join("\n").to_lowercase(), storage);
                    let _ = stream.write_all(answer.as_bytes());
                }
            })
        };
        let servers = [address, storage].into_iter().zip(listeners.map(serve)).collect();
        Self { address, state, servers }
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state.lock().closing = true;
        for (address, thread) in self.servers.drain(..) {
            let _ = TcpStream::connect(address);
            let _ = thread.join();
        }
    }
}

impl State {
    fn answer(&mut self, request: String, storage: SocketAddr) -> String {
        self.requests.push(request.clone());
        let head = |status: u16, length: usize, headers: &str| {
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
        };
        let path = request.split(' ').nth(1).unwrap();
        let name = path.rsplit('/').next().unwrap();
        let (Some(contents), None) = (self.files.get(name), self.refusal) else {
            let (status, code) = self.refusal.unwrap_or((404, "EntryNotFound"));
            return head(status, 0, &format!("x-error-code: {code}\r\n"));
        };
        let (hash, size) = (sha256(contents), contents.len());
        let commit = format!("x-repo-commit: {}\r\n", self.commit);
        if path.starts_with("/small/") {
            let body = if request.starts_with("get") { contents } else { "" };
            head(200, size, &format!("{commit}etag: W/\"{}\"\r\n", digest(git_blob(size as u64), contents)))
                + body
        } else if path.starts_with("/storage/") {
            let range =
                request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
            let start = range.filter(|_| !self.ignores_ranges).map_or(0, |start| start.parse().unwrap());
            let end = if self.cuts > 0 { (start + size) / 2 } else { size };
            self.cuts = self.cuts.saturating_sub(1);
            let body = if self.corrupts { &"?".repeat(size) } else { contents };
            head(if start > 0 { 206 } else { 200 }, size - start, "etag: \"other\"\r\n") + &body[start..end]
        } else if name.ends_with(".safetensors") {
            let linked = format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n");
            head(302, 0, &format!("{commit}{linked}location: http://{storage}/storage/{name}\r\n"))
        } else {
            head(307, 0, &format!("location: /small/{name}\r\n"))
        }
    }
}
