//! A listening socket, on TCP or a Unix path.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, UnixListener, UnixSocket, UnixStream};

use super::address::Address;
use super::connection::Connection;

/// With tokio's 128, a burst of connections overflows, and each one lost waits a second to try again.
const BACKLOG: u16 = 4096;

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// Who can connect to a listener.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    UnixSocket,
    Loopback,
    Network,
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

    pub fn reach(&self) -> Reach {
        let Self::Tcp(listener) = self else { return Reach::UnixSocket };
        let is_loopback =
            listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
        if is_loopback { Reach::Loopback } else { Reach::Network }
    }

    pub(super) async fn accept(&self, head_timeout: Duration) -> Connection {
        loop {
            let accepted = match self {
                Self::Tcp(listener) => {
                    listener.accept().await.map(|(stream, _)| Connection::tcp(stream, head_timeout))
                }
                Self::Unix(listener) => {
                    listener.accept().await.map(|(stream, _)| Connection::unix(stream, head_timeout))
                }
            };
            match accepted {
                Ok(connection) => return connection,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            // With no file descriptor left, it would fail again at once.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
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
