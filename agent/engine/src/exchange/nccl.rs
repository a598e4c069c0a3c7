//! Between GPUs, NCCL moves the bytes. It is given only what all ranks have checked, so it never sees a
//! mismatch.
#![allow(unsafe_code)]

use crossdock_core::frame::{Tally, flag};
use crossdock_core::reduce::Scalar;
use crossdock_core::spec::TransportPolicy;
use crossdock_core::verdict::Statement;
use crossdock_core::{Error, Reduction, Result};
use crossdock_cuda::nccl::{Nccl, Operation, UniqueId, type_code};
use crossdock_memory::Span;

use super::round::{NOTHING_EXCHANGED, Round};
use super::{Exchange, Path, Plan};
use crate::nccl::{self, NcclLink};
use crate::{Buffer, Call, Stop};

/// A collective of NCCL's own that does what the exchange is for.
#[derive(Clone, Copy, Default)]
pub enum Native {
    #[default]
    None,
    Broadcast {
        root: usize,
    },
    AllGather,
    Reduce {
        to: Span,
        pooled: bool,
        scalar: Scalar,
        reduction: Reduction,
    },
}

impl Native {
    pub(crate) fn reduce(to: &Buffer, scalar: Scalar, reduction: Reduction) -> Self {
        type_code(scalar).map_or(Self::None, |_| Self::Reduce {
            to: to.span,
            pooled: to.region.is_some(),
            scalar,
            reduction,
        })
    }
}

impl Call<'_> {
    /// The flags by which a rank with GPU buffers offers to use NCCL.
    pub(super) fn offer_nccl(&self, plan: &Plan, native: Native) -> Result<u32> {
        let policy = self.channel.membership.spec.transport;
        let on_gpu = plan.input.span.kind.gpu().and(plan.out_kind.gpu()).is_some();
        match (policy, on_gpu) {
            (TransportPolicy::Nccl, false) => {
                return Err(Error::invalid(
                    "transport is Nccl, so input and output must both be on the GPU, or neither",
                ));
            }
            (TransportPolicy::Auto | TransportPolicy::Nccl | TransportPolicy::Rdma, true)
                if self.peers.len() > 1 => {}
            _ => return Ok(0),
        }
        if let Err(cause) = Nccl::get() {
            return if policy == TransportPolicy::Nccl {
                Err(Error::other(format!("transport is Nccl, but {cause}")))
            } else {
                Ok(0)
            };
        }
        let role = |pooled: bool, [yes, no]: [u32; 2]| if pooled { yes } else { no };
        let receives_pooled = match native {
            Native::Reduce { pooled, .. } => pooled,
            Native::Broadcast { root }
                if root == self.channel.me
                    && plan.given.is_none()
                    && self.peers[root].share.send.len == 0 =>
            {
                plan.input.region.is_some()
            }
            _ => plan.given.as_ref().is_none_or(|out| out.region.is_some()),
        };
        let sends = if plan.input.span.len == 0 {
            0
        } else {
            role(plan.input.region.is_some(), [flag::SENDS_POOLED, flag::SENDS_PLAIN])
        };
        Ok(flag::NCCL | sends | role(receives_pooled, [flag::RECEIVES_POOLED, flag::RECEIVES_PLAIN]))
    }

    /// Every rank decides from the same headers, so all decide alike.
    pub(super) fn chooses_nccl(&mut self, tally: &Tally) -> Result<bool, Stop> {
        let (membership, offered) = (&self.channel.membership, tally.all & flag::NCCL != 0);
        match membership.spec.transport {
            TransportPolicy::Nccl if !offered && tally.any & flag::NCCL != 0 => {
                let own = (self.peers[self.channel.me].share.header.gpu == 0)
                    .then(|| Error::invalid("transport is Nccl, but its arrays are not on a GPU"));
                return self.poll_objections(own.map(Statement::refusal), NOTHING_EXCHANGED).map(|()| false);
            }
            TransportPolicy::Nccl => return Ok(offered),
            TransportPolicy::Auto | TransportPolicy::Rdma
                if tally.all & flag::IN_DEVICE != 0 && !tally.one_gpu => {}
            _ => return Ok(false),
        }
        let mut gpus: Vec<u64> = self.peers.iter().map(|peer| peer.share.header.gpu).collect();
        gpus.sort_unstable();
        let distinct = gpus.windows(2).all(|pair| pair[0] != pair[1]);
        let staging = "GPU blocks are staged through pinned memory";
        if !distinct {
            membership.agent.note(
                "nccl",
                &format!("not used, as only some ranks share a GPU; other {staging}"),
                "SharedGpuStaging",
            );
        } else if !offered {
            let cause = Nccl::get()
                .as_ref()
                .err()
                .map_or("another rank lacks it, or has a host buffer", String::as_str);
            membership.agent.note("nccl", &format!("not used: {cause}; {staging}"), "NcclUnavailable");
        }
        Ok(distinct && offered)
    }

    /// Returns whether NCCL was given the reduction as well.
    pub(super) fn through_nccl(
        &mut self,
        plan: &mut Plan,
        tally: &Tally,
        exchange: &Exchange<'_>,
    ) -> Result<bool, Stop> {
        // NCCL's collectives need all ranks to pass registered buffers, or none; its send and recv do not.
        let some_of_each = |both: u32| tally.any & both == both;
        let mixed = some_of_each(flag::SENDS_POOLED | flag::SENDS_PLAIN)
            || some_of_each(flag::RECEIVES_POOLED | flag::RECEIVES_PLAIN);
        let native = if mixed || self.channel.membership.spec.memory.debug.checksum {
            Native::None
        } else {
            exchange.native
        };
        let reduces = matches!(native, Native::Reduce { .. });
        if reduces {
            for share in self.peers.iter_mut().map(|peer| &mut peer.share) {
                share.receive = Span { len: share.header.rows as usize * plan.row_bytes, ..Span::EMPTY };
            }
        } else if tally.settled() {
            self.lay_out(plan)?;
        } else {
            let objection = exchange
                .expect
                .and_then(|expect| self.dispute(expect))
                .or_else(|| self.lay_out(plan).err().map(Statement::refusal));
            self.poll_objections(objection, NOTHING_EXCHANGED)?;
        }
        let (from, stream) = (
            plan.input.span,
            self.copier.stream.ok_or_else(|| Error::other("NCCL was chosen without a GPU"))?,
        );
        let blocks: Vec<(Span, Span)> =
            self.peers.iter().map(|peer| (peer.share.send, peer.share.receive)).collect();
        let operation = match native {
            Native::Reduce { to, scalar, reduction, .. } => Operation::Reduce { from, to, scalar, reduction },
            Native::Broadcast { root } if blocks[root].1.len == 0 => {
                Operation::Broadcast { from, to: from, root }
            }
            Native::Broadcast { root } => Operation::Broadcast {
                from: if from.len > 0 { from } else { blocks[root].1 },
                to: blocks[root].1,
                root,
            },
            Native::AllGather if blocks.iter().all(|(_, receive)| receive.len == from.len) => {
                Operation::AllGather { from, to: plan.output().span }
            }
            _ => Operation::Exchange(&blocks),
        };
        self.peers
            .iter_mut()
            .for_each(|peer| (peer.share.outgoing, peer.share.incoming) = (Path::Nccl, Path::Nccl));
        if self.peers.iter().all(|peer| peer.share.header.largest == 0) || plan.row_bytes == 0 {
            return Ok(reduces);
        }
        let link = self.nccl_link(stream.gpu)?;
        // SAFETY: the spans were checked. The caller's are ordered by its stream, and the pool's by their fences.
        unsafe { link.launch(operation, stream)? };
        self.wait.until(|| link.is_ready())?;
        self.unconfirmed = Some(stream.record()?);
        Ok(reduces)
    }

    /// The communicator's NCCL communicator, started on first use. Its id travels over the links.
    fn nccl_link(&mut self, gpu: &'static crossdock_cuda::Gpu) -> Result<std::sync::Arc<NcclLink>> {
        if let Some(link) = self.channel.nccl.get() {
            return if link.gpu.id == gpu.id {
                Ok(link.clone())
            } else {
                Err(Error::other("a communicator keeps the GPU of its first NCCL call"))
            };
        }
        let library = Nccl::get().as_ref().map_err(Error::other)?;
        let own = if self.channel.me == 0 { library.unique_id()? } else { UniqueId([0; 128]) };
        let machine = nccl::machine_id();
        self.round(Round::Setup, |_, _, stamp| {
            Ok(Some(([stamp, machine, 0, 0, 0, 0, 0], Span::of(&own.0))))
        })?;
        // SAFETY: the link keeps a payload valid until the exchange ends.
        let sent = self.peers[0]
            .share
            .frame
            .map(|frame| unsafe { std::slice::from_raw_parts(frame.payload.pointer(), frame.payload.len) });
        let id = sent
            .map_or(Ok(own), |bytes| bytes.try_into().map(UniqueId))
            .map_err(|_| Error::other("the NCCL id is garbled"))?;
        let neighbours =
            self.peers.iter().filter_map(|peer| Some((peer.rank, peer.share.frame?.words[1] == machine)));
        let neighbours: Vec<_> = neighbours.collect();
        nccl::apply_policy(self.channel, gpu);
        let link =
            NcclLink::start(self.channel, library.start(gpu, id, self.channel.me, self.peers.len())?, gpu)?;
        let link = self.channel.nccl.get_or_init(|| link).clone();
        self.wait.until(|| link.is_ready().map_err(nccl::with_remedy))?;
        link.observe(&self.channel.memory.observers)?;
        nccl::describe(self.channel, library, &neighbours);
        Ok(link)
    }
}
