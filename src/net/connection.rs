//! An accepted socket, as hyper should see it.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustls::ServerConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;

use super::authority::AuthorityFilter;
use super::protocol::{HeadTimer, Protocol};

/// Finds clients whose machine vanished, which would otherwise keep their unread answers for ever.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first byte of a TLS connection. HTTP begins with a letter.
const TLS_HANDSHAKE: u8 = 0x16;

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

pub struct Connection {
    stream: Box<dyn Socket>,
    authority: Option<AuthorityFilter>,
    protocol: Protocol,
    pub head_timer: Arc<HeadTimer>,
    pub peer: Peer,
    pub address: Option<SocketAddr>,
}

/// What the connection has established. Each of its calls carries a copy.
#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// No network sees its bytes: it uses TLS or a Unix socket.
    pub private: bool,
    /// It showed a certificate from `--tls-client-ca`.
    pub certified: bool,
}

impl Connection {
    pub fn tcp(stream: TcpStream, head_timeout: Duration) -> Self {
        _ = stream.set_nodelay(true);
        _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER));
        Self { address: stream.peer_addr().ok(), ..Self::new(Box::new(stream), head_timeout) }
    }

    pub fn unix(stream: UnixStream, head_timeout: Duration) -> Self {
        let peer = Peer { private: true, certified: false };
        Self { authority: Some(AuthorityFilter::START), peer, ..Self::new(Box::new(stream), head_timeout) }
    }

    fn new(stream: Box<dyn Socket>, head_timeout: Duration) -> Self {
        let (protocol, head_timer) = (Protocol::Unknown(0), HeadTimer::start(head_timeout));
        Self { stream, authority: None, protocol, head_timer, peer: Peer::default(), address: None }
    }

    /// Answers a TLS handshake, if one comes. Plain text goes through too, since Kubernetes probes speak
    /// nothing else, and `Credentials::check` refuses it all but health.
    pub async fn secure(self, config: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        let Some(config) = config else { return Ok(self) };
        let handshake = async {
            let mut stream = BufReader::new(self.stream);
            if stream.fill_buf().await?.first() != Some(&TLS_HANDSHAKE) {
                return Ok(Self { stream: Box::new(stream), ..self });
            }
            let stream = TlsAcceptor::from(config).accept(stream).await?;
            let peer = Peer { private: true, certified: stream.get_ref().1.peer_certificates().is_some() };
            Ok(Self { stream: Box::new(stream), peer, ..self })
        };
        tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if Pin::new(&mut self.stream).poll_read(context, buffer)?.is_pending() {
            if self.protocol != Protocol::Http2 && self.head_timer.has_expired(context) {
                return Poll::Ready(Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "a request's head is too slow",
                )));
            }
            return Poll::Pending;
        }
        let bytes = &mut buffer.filled_mut()[before..];
        if let Protocol::Unknown(_) = self.protocol {
            self.protocol = self.protocol.after(bytes);
            if let Protocol::Http1 | Protocol::Http2 = self.protocol {
                self.head_timer.stop();
            }
        }
        if self.protocol == Protocol::Http1 {
            self.head_timer.note_bytes();
            return Poll::Ready(Ok(()));
        }
        if let Some(filter) = &mut self.authority {
            filter.apply(bytes);
        }
        Poll::Ready(Ok(()))
    }
}

/// It does not claim vectored writes, on purpose. With them, h2 makes a system call for each frame of 256 bytes
/// or more. Without, it joins frames of up to 1 KiB, so a batch's small answers leave in one write.
/// HTTP/1 is told to use them regardless.
impl AsyncWrite for Connection {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
