//! Finding the ranks that can share memory, and handing them a segment.
//!
//! The lowest rank of each host makes the segment, and passes it over an abstract Unix socket,
//! which vanishes with its process. Both ends check that the other is the same user. No call here
//! blocks: the ranks wait for each other on the side channel, where a lost one is noticed.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
};

use comm_core::{CommResult, Communicator, Group};
use rustix::{
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
    process::geteuid,
};

use super::segment::{MAX_RANKS, Segment};

/// Bytes in the two fields of a [`Contact`].
const NAME: usize = 16;
const HOST_ID: usize = 80;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What the ranks have set up together.
pub(super) struct Setup {
    /// For each rank of the group, the lowest rank on its host.
    pub(super) hosts: Vec<usize>,
    /// The segment of this rank's host.
    pub(super) segment: Segment,
}

/// What each rank tells the others about itself.
struct Contact<'a> {
    /// The name of its listening socket.
    socket_name: &'a [u8],
    /// Its kernel, network namespace and user. Ranks that have these in common can reach and trust
    /// each other's sockets.
    host_id: &'a [u8],
}

impl<'a> Contact<'a> {
    fn decode(bytes: &'a [u8]) -> Self {
        let (socket_name, host_id) = bytes.split_at(NAME);
        Self { socket_name, host_id }
    }
}

/// Every rank of `side` calls this together.
pub(super) fn share_memory(side: &Group) -> CommResult<Setup> {
    let (listener, contact) = side.attempt_together("open a socket for shared memory", listen())?;
    let contacts = side.agree_and_share("the search for ranks on this host", &contact)?;
    let contacts: Vec<_> = contacts.chunks(NAME + HOST_ID).map(Contact::decode).collect();
    let mut lowest = HashMap::new();
    let hosts =
        (0..).zip(&contacts).map(|(rank, contact)| *lowest.entry(contact.host_id).or_insert(rank));
    let hosts: Vec<usize> = hosts.collect();

    let leader = hosts[side.rank()];
    let ranks = hosts.iter().filter(|&&host| host == leader).count();
    let socket = side.attempt_together(
        "reach the ranks on its host",
        dial(contacts[leader].socket_name, ranks),
    )?;
    let sent = if side.rank() == leader { send_segment(&listener, ranks) } else { Ok(()) };
    side.attempt_together("make shared memory", sent)?;
    let segment = receive_segment(&socket).and_then(|file| Segment::map(file, ranks));
    Ok(Setup { hosts, segment: side.attempt_together("map shared memory", segment)? })
}

fn padded(text: &str, length: usize) -> Vec<u8> {
    text.bytes().chain(std::iter::repeat(0)).take(length).collect()
}

/// Returns a listening socket with a random name, and the bytes of this rank's [`Contact`].
fn listen() -> io::Result<(OwnedFd, Vec<u8>)> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
    let host_id = format!("{namespace} {} {boot}", geteuid().as_raw());
    let mut name = [0; NAME];
    rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;

    let listener = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(&name)?)?;
    net::listen(&listener, 2 * MAX_RANKS as i32)?;
    Ok((listener, [&name[..], &padded(&host_id, HOST_ID)].concat()))
}

fn is_this_user(socket: &OwnedFd) -> io::Result<bool> {
    Ok(net::sockopt::socket_peercred(socket)?.uid == geteuid())
}

fn dial(name: &[u8], ranks: usize) -> io::Result<OwnedFd> {
    if ranks > MAX_RANKS {
        return Err(io::Error::other(format!("they are {ranks}; the limit is {MAX_RANKS}")));
    }
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    if !is_this_user(&socket)? {
        return Err(io::Error::other("their socket is another user's"));
    }
    Ok(socket)
}

/// Sends a new segment to the ranks that have dialled, this one included.
fn send_segment(listener: &OwnedFd, ranks: usize) -> io::Result<()> {
    let (file, mut served) = (Segment::create(ranks)?, 0);
    while served < ranks {
        let socket = net::accept_with(listener, FLAGS)?;
        if is_this_user(&socket)? {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (files, mut control) = ([file.as_fd()], SendAncillaryBuffer::new(&mut space));
            control.push(SendAncillaryMessage::ScmRights(&files));
            net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
            served += 1;
        }
    }
    Ok(())
}

fn receive_segment(socket: &OwnedFd) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.map(File::from).ok_or_else(|| io::Error::other("no file came with the message"))
}
