//! A channel over a TCP connection that is encrypted.

use std::{io::IoSlice, ops::Range};

use super::{
    Broken,
    tcp::{read, write},
};
use crate::{
    net::Descriptor,
    protocol::records::{Cipher, HEAD_BYTES, PAYLOAD_BYTES_MAX, record_bytes},
};

/// What a buffer holds until a record needs more. Most channels carry only small messages.
const SMALL_BYTES: usize = 4 << 10;
const LARGE_BYTES: usize = record_bytes(PAYLOAD_BYTES_MAX) + HEAD_BYTES;

pub struct SealedChannel {
    socket: Descriptor,
    cipher: Cipher,
    /// The parts of one payload, side by side.
    gathered: Buffer,
    outgoing: Buffer,
    incoming: Buffer,
    /// The length of the body that is arriving, once its head has been opened.
    body_bytes: Option<usize>,
    opened: Buffer,
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    held: Range<usize>,
}

impl Buffer {
    /// Growing once, to the full size, keeps later calls free of allocation.
    fn with_room(&mut self, room: usize) -> &mut [u8] {
        if self.bytes.len() < room {
            let is_small = room <= SMALL_BYTES;
            (self.bytes).resize(if is_small { SMALL_BYTES } else { LARGE_BYTES }, 0);
        }
        &mut self.bytes
    }

    fn held(&self) -> &[u8] {
        &self.bytes[self.held.clone()]
    }
}

impl SealedChannel {
    pub fn new(socket: Descriptor, cipher: Cipher) -> Self {
        Self {
            socket,
            cipher,
            gathered: Buffer::default(),
            outgoing: Buffer::default(),
            incoming: Buffer::default(),
            body_bytes: None,
            opened: Buffer::default(),
        }
    }

    pub fn socket(&self) -> &Descriptor {
        &self.socket
    }

    /// A record's last byte counts as sent once the whole record has left, so the caller comes back
    /// until then. The others count at once, which frees it to receive over them.
    pub fn send(&mut self, parts: &[IoSlice]) -> Result<usize, Broken> {
        let mut sent = 0;
        if self.outgoing.held.is_empty() {
            match self.seal(parts) {
                0 => return Ok(0),
                payload => sent = payload - 1,
            }
        }
        self.outgoing.held.start += write(&self.socket, &[IoSlice::new(self.outgoing.held())])?;
        Ok(sent + usize::from(self.outgoing.held.is_empty()))
    }

    /// Makes a record of the first bytes of `parts`, and returns how many it took.
    fn seal(&mut self, parts: &[IoSlice]) -> usize {
        let length = PAYLOAD_BYTES_MAX.min(parts.iter().map(|part| part.len()).sum());
        let payload = match parts {
            _ if length == 0 => return 0,
            [first, ..] if first.len() >= length => &first[..length],
            _ => {
                let gathered = &mut self.gathered.with_room(length)[..length];
                let mut filled = 0;
                for part in parts {
                    let count = part.len().min(length - filled);
                    gathered[filled..][..count].copy_from_slice(&part[..count]);
                    filled += count;
                }
                gathered
            }
        };
        let record = self.outgoing.with_room(record_bytes(length));
        self.outgoing.held = 0..self.cipher.seal(payload, record);
        length
    }

    pub fn peek(&mut self) -> Result<&[u8], Broken> {
        while self.opened.held.is_empty() {
            let needed = self.body_bytes.unwrap_or(HEAD_BYTES);
            if self.incoming.held.len() < needed {
                if self.read_towards(needed)? == 0 {
                    break;
                }
                continue;
            }
            let message = &self.incoming.held()[..needed];
            match self.body_bytes.take() {
                None => self.body_bytes = Some(self.cipher.open_head(message)?),
                Some(_) => {
                    self.opened.held =
                        0..self.cipher.open(message, self.opened.with_room(needed))?;
                }
            }
            self.incoming.held.start += needed;
        }
        Ok(self.opened.held())
    }

    pub fn consume(&mut self, bytes: usize) {
        self.opened.held.start += bytes;
    }

    /// Reads little beyond the message of `needed` bytes, since the rest has to be moved later.
    fn read_towards(&mut self, needed: usize) -> Result<usize, Broken> {
        let (held, end) = (self.incoming.held.clone(), needed + HEAD_BYTES);
        let bytes = self.incoming.with_room(end);
        if held.start > 0 {
            bytes.copy_within(held.clone(), 0);
        }
        let count = read(&self.socket, &mut bytes[held.len()..end.max(SMALL_BYTES)])?;
        self.incoming.held = 0..held.len() + count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        os::unix::net::UnixStream,
    };

    use super::*;
    use crate::{protocol::handshake::tests::shake_hands, random::Random};

    /// A channel, and the other end of its socket, which holds very little.
    fn channel(cipher: Option<Cipher>) -> (SealedChannel, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        for end in [&ours, &theirs] {
            end.set_nonblocking(true).unwrap();
            rustix::net::sockopt::set_socket_send_buffer_size(end, 4096).unwrap();
        }
        let channel = SealedChannel::new(Descriptor::new(ours.into()), cipher.unwrap());
        (channel, theirs)
    }

    /// Sends `parts` through a relay that may change the stream, and returns that and what arrived.
    fn relay(parts: &[&[u8]], change: impl Fn(&mut [u8])) -> (Vec<u8>, Result<Vec<u8>, Broken>) {
        let [(mut sender, mut tap), (mut receiver, mut feed)] = shake_hands([true; 2]).map(channel);
        let mut parts = Vec::from_iter(parts.iter().map(|part| IoSlice::new(part)));
        let (mut unsent, mut stream) = (&mut parts[..], Vec::new());
        while !unsent.is_empty() {
            let sent = sender.send(unsent).unwrap();
            IoSlice::advance_slices(&mut unsent, sent);
            tap.read_to_end(&mut stream).unwrap_err();
        }
        change(&mut stream);
        let (mut random, mut rest, mut arrived) = (Random(1), &stream[..], Vec::new());
        let outcome = loop {
            let piece = rest.len().min(random.pick(&[1, 17, 3000]));
            rest = &rest[feed.write(&rest[..piece]).unwrap_or(0)..];
            let count = match receiver.peek() {
                Err(broken) => break Err(broken),
                Ok([]) if rest.is_empty() => break Ok(arrived),
                Ok(bytes) => arrived.write(&bytes[..bytes.len().min(9000)]).unwrap(),
            };
            receiver.consume(count);
        };
        (stream, outcome)
    }

    #[test]
    fn any_parts_arrive_whole_and_none_in_the_clear() {
        let text = b"the gradient of layer 1. ".repeat(8000);
        let parts = [&text[..48], &[], &text[..], &text[..1], &text[..70_000]];
        let (stream, arrived) = relay(&parts, |_| ());
        assert!(arrived.unwrap() == parts.concat());
        assert!(!stream.windows(8).any(|bytes| bytes == b"gradient"));
    }

    #[test]
    fn a_flipped_bit_anywhere_is_an_error() {
        for at in 0..record_bytes(5) {
            let (_, outcome) = relay(&[b"12345"], |stream| stream[at] ^= 0x80);
            assert_eq!(outcome, Err(Broken::Tampered), "byte {at}");
        }
    }
}
