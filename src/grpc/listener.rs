//! Where the server listens, and the connections that come of it.

use std::fs::{self, Permissions};
use std::future::{poll_fn, ready};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use socket2::SockRef;
use tokio::net::{TcpListener, UnixListener, UnixSocket, UnixStream};
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};

use super::Credentials;
use super::connection::Connection;
use super::seats::{Seats, Ticketed};

/// With tokio's 128, a burst of connections overflows, and each one lost waits a second to try again.
const BACKLOG: u16 = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    /// `HOST:PORT`.
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) =
            text.strip_prefix("unix://").or(text.strip_prefix("unix:")).filter(|path| !path.is_empty())
        {
            return Ok(Self::Unix(path.into()));
        }
        let text = text.strip_prefix("http://").unwrap_or(text);
        match text.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.into()))
            }
            _ => Err("expected HOST:PORT, such as 127.0.0.1:8001, or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// Also returns the address with the port that was given for a port of 0.
    pub async fn bind(address: &Address, socket_mode: u32) -> io::Result<(Self, Address)> {
        match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                SockRef::from(&listener).listen(BACKLOG.into())?;
                let bound = Address::Tcp(listener.local_addr()?.to_string());
                Ok((Self::Tcp(listener), bound))
            }
            Address::Unix(path) => {
                remove_if_stale(path).await?;
                let socket = UnixSocket::new_stream()?;
                socket.bind(path)?;
                // Before it listens, so that nobody gets in under the umask's mode.
                fs::set_permissions(path, Permissions::from_mode(socket_mode))?;
                Ok((Self::Unix(socket.listen(BACKLOG.into())?), address.clone()))
            }
        }
    }

    /// Handshakes run side by side, so that a silent client holds up no other.
    pub(super) fn connections(self, seats: Arc<Seats>, credentials: Arc<Credentials>) -> Connections {
        let accepted = match self {
            Self::Tcp(listener) => TcpListenerStream::new(listener).map_ok(Connection::tcp).boxed(),
            Self::Unix(listener) => UnixListenerStream::new(listener).map_ok(Connection::unix).boxed(),
        };
        let accepted = accepted.filter_map(async |connection| {
            if let Err(error) = &connection {
                tracing::warn!(%error, "cannot accept a connection");
                // With no file descriptor left, it would fail again at once.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            connection.ok()
        });
        let secure = move |connection: Connection| {
            let (ticket, handshake) = (seats.enter(), connection.secure(credentials.tls()));
            async move {
                let connection = tokio::select! {
                    secured = handshake => secured,
                    error = poll_fn(|context| ticket.poll_closed(context)) => Err(error),
                }?;
                Ok(Ticketed { connection, ticket })
            }
        };
        let secured = accepted.map(secure).buffer_unordered(usize::MAX);
        let logged =
            secured.inspect_err(|error: &io::Error| tracing::debug!(%error, "a TLS handshake failed"));
        Connections(logged.filter_map(|connection| ready(connection.ok())).boxed())
    }
}

/// A socket that nobody answers on was left by a server that has gone.
async fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).await.is_err_and(refused) {
        fs::remove_file(path)?;
    }
    Ok(())
}

pub struct Connections(pub BoxStream<'static, Ticketed>);

impl axum::serve::Listener for Connections {
    type Io = Ticketed;
    type Addr = ();

    async fn accept(&mut self) -> (Ticketed, ()) {
        (self.0.next().await.expect("a listener never ends"), ())
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
