//! Messages from one instance to another.
//!
//! Each direction between two instances is a lane of its own. So messages keep their order, and
//! neither wait for collectives nor for traffic the other way.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Communicator, Handle, Probe, lane::Purpose};
use crate::{
    Element, Result,
    algorithms::Collective,
    protocol::call::{Call, Kind},
};

impl Communicator {
    /// Sends `buffer` to member `to`, which must receive the same type and length.
    ///
    /// A small message returns at once, and a mismatch then shows in a later call. A large one
    /// waits for the receiver, so use [`start_send`](Self::start_send) if both ends send first.
    pub fn send<T: Element>(&self, buffer: &[T], to: usize) -> Result<()> {
        self.towards(self.index(), to)?.send_here(buffer)
    }

    /// Fills `buffer` with the next message from member `from`.
    pub fn receive<T: Element>(&self, buffer: &mut [T], from: usize) -> Result<()> {
        self.towards(from, self.index())?.receive_here(buffer)
    }

    /// Starts a [`send`](Self::send). The handle gives the buffer back.
    pub fn start_send<T: Element, B>(&self, buffer: B, to: usize) -> Handle<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        match self.towards(self.index(), to) {
            Ok(lane) => lane.start(move |lane| lane.send_here(buffer.as_ref()).map(|()| buffer)),
            Err(error) => Handle::failed(error),
        }
    }

    /// Starts a [`receive`](Self::receive). The handle gives the filled buffer back.
    pub fn start_receive<T: Element, B>(&self, mut buffer: B, from: usize) -> Handle<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        match self.towards(from, self.index()) {
            Ok(lane) => lane.start(move |lane| lane.receive_here(buffer.as_mut()).map(|()| buffer)),
            Err(error) => Handle::failed(error),
        }
    }

    /// Waits up to a tenth of a second for the next message from member `from`, and takes nothing.
    /// No timeout counts this wait, and the member's departure is no failure.
    #[doc(hidden)]
    pub fn probe(&self, from: usize) -> Result<Probe> {
        let lane = self.towards(from, self.index())?;
        lane.take_turn()?;
        lane.lane.probe(self.session(), 0)
    }

    fn towards(&self, from: usize, to: usize) -> Result<Self> {
        self.check()?;
        self.require_member("sender", from)?;
        self.require_member("receiver", to)?;
        self.require(from != to, || "an instance cannot send to itself".into())?;
        let ends = [from, to].map(|member| self.lane.members[member]);
        Ok(self.on_lane(Purpose::Messages, self.lane.label, ends.into()))
    }

    fn send_here<T: Element>(&self, buffer: &[T]) -> Result<()> {
        let call = Call::new(Kind::Message, T::TYPE, buffer.len());
        let bytes = size_of_val(buffer);
        self.collective(
            call,
            Collective::Send { bytes },
            cast_slice(buffer),
            &mut [],
        )
    }

    fn receive_here<T: Element>(&self, buffer: &mut [T]) -> Result<()> {
        let call = Call::new(Kind::Message, T::TYPE, buffer.len());
        let bytes = size_of_val(buffer);
        self.collective(
            call,
            Collective::Receive { bytes },
            &[],
            cast_slice_mut(buffer),
        )
    }
}
