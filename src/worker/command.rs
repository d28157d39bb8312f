//! What other threads tell a worker to do. Unlike a job, a command is never refused.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::executor::AnyExecutor;
use super::inbox::{ExecutorId, InboxItem};
use crate::schedule::RequestKey;

/// Their channel needs no bound: there are at most a few for each accepted request or model.
pub(super) enum Command {
    Install(ExecutorId, Box<dyn AnyExecutor>),
    Retire(ExecutorId),
    Notice(ExecutorId, RequestKey),
    Poll(ExecutorId),
    Trim(OnTrimmed),
    Drain,
    Stop(String),
}

pub(super) type OnTrimmed = Box<dyn FnOnce(Trimmed) + Send>;

/// Memory before and after a trim, in that order, and how long it held the worker.
#[derive(Debug, Clone, Copy)]
pub struct Trimmed {
    pub reserved_bytes: [usize; 2],
    pub resident_bytes: [usize; 2],
    pub took: Duration,
}

impl Trimmed {
    /// Together with another device's trim that came after it. The two share the process's resident memory.
    pub fn then(self, later: Self) -> Self {
        Self {
            reserved_bytes: [0, 1].map(|index| self.reserved_bytes[index] + later.reserved_bytes[index]),
            resident_bytes: [self.resident_bytes[0], later.resident_bytes[1]],
            took: self.took.max(later.took),
        }
    }
}

/// The sending ends of a worker's two channels.
pub(super) struct Senders {
    pub inbox: Sender<InboxItem>,
    pub commands: Sender<Command>,
}

impl Senders {
    pub fn command(&self, command: Command) {
        // Neither can be lost: a worker with a full inbox is awake, and one that has gone needs no commands.
        _ = self.commands.send(command);
        _ = self.inbox.try_send(InboxItem::Wake);
    }
}

#[derive(Clone)]
pub(super) struct ExecutorAddress {
    pub senders: Arc<Senders>,
    pub id: ExecutorId,
}

impl ExecutorAddress {
    /// A request without a key is still in the inbox, and will be looked at when it comes out.
    pub fn notify(&self, key: Option<RequestKey>) {
        if let Some(key) = key {
            self.senders.command(Command::Notice(self.id, key));
        }
    }
}
