//! An accepted socket, as HTTP/2 should see it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::server::Connected;

use super::authority::Place;

/// Finds clients whose machine vanished, which would otherwise keep their unread answers for ever.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

pub struct Connection<S> {
    stream: S,
    authority: Option<Place>,
}

/// tonic leaves the options of sockets that it did not accept alone.
pub fn tcp(stream: TcpStream) -> Connection<TcpStream> {
    _ = stream.set_nodelay(true);
    _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER));
    Connection { stream, authority: None }
}

pub fn unix(stream: UnixStream) -> Connection<UnixStream> {
    Connection { stream, authority: Some(Place::START) }
}

impl<S> Connected for Connection<S> {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl<S: AsyncRead + Unpin> AsyncRead for Connection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if let Some(place) = &mut self.authority {
            place.mend(&mut buffer.filled_mut()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

/// It declines vectored writes on purpose. With them, h2 makes a system call for each frame of 256 bytes
/// or more. Without, it joins frames of up to 1 KiB, so a batch's small answers leave in one write.
impl<S: AsyncWrite + Unpin> AsyncWrite for Connection<S> {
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
