//! The driver's controls for scheduling a context. None of them needs a privilege.

use crate::{
    abi::{self, NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS, NV2080_CTRL_GR_GET_CTXSW_STATS_PARAMS},
    client::RmClient,
    state::ComputeGroup,
};

/// Counts that only rise, until they wrap around.
#[derive(Clone, Copy)]
pub struct Switches {
    /// How often the driver has switched to the context.
    pub all: u32,
    /// How often it has switched away in the middle of a kernel.
    pub preempted: u32,
}

impl ComputeGroup {
    pub(super) fn slice_us(&self) -> Option<u64> {
        self.control(self.key.handle, abi::NVA06C_CTRL_CMD_GET_TIMESLICE, 0)
    }

    pub(super) fn set_slice_us(&self, slice_us: u64) -> Option<()> {
        self.control(
            self.key.handle,
            abi::NVA06C_CTRL_CMD_SET_TIMESLICE,
            slice_us,
        )
        .map(drop)
    }

    pub(super) fn switches(&self) -> Option<Switches> {
        let question = NV2080_CTRL_GR_GET_CTXSW_STATS_PARAMS {
            hChannel: self.key.handle,
            ..Default::default()
        };
        let answer = self.control(
            self.subdevice,
            abi::NV2080_CTRL_CMD_GR_GET_CTXSW_STATS,
            question,
        )?;
        Some(Switches {
            all: answer.restoreCnt,
            preempted: answer.ctaSaveCnt.wrapping_add(answer.cilpSaveCnt),
        })
    }

    /// A kernel that is running is preempted, and carries on when the channels are resumed.
    pub(super) fn pause(&self) -> Option<()> {
        self.disable(self.channels(), true)?;
        let request = abi::NVA06C_CTRL_PREEMPT_PARAMS {
            bWait: 1,
            bManualTimeout: 0,
            timeoutUs: 0,
        };
        self.control(self.key.handle, abi::NVA06C_CTRL_CMD_PREEMPT, request)
            .map(drop)
    }

    pub(super) fn resume(&self) {
        // The driver refuses the whole list if CUDA has freed any of it.
        if self.disable(self.channels(), false).is_none() {
            for channel in self.channels().chunks(1) {
                self.disable(channel, false);
            }
        }
    }

    fn disable(&self, channels: &[u32], is_disabled: bool) -> Option<()> {
        let mut request = NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS {
            bDisable: is_disabled.into(),
            numChannels: channels.len().try_into().ok()?,
            // Otherwise the driver preempts whichever context has the card, which cuts its slice short.
            bOnlyDisableScheduling: 1,
            bRewindGpPut: 0,
            pRunlistPreemptEvent: 0,
            hClientList: [self.key.client; _],
            hChannelList: [0; _],
        };
        for (place, channel) in request.hChannelList.iter_mut().zip(channels) {
            *place = *channel;
        }
        self.control(
            self.subdevice,
            abi::NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS,
            request,
        )
        .map(drop)
    }

    fn control<T>(&self, object: u32, command: u32, parameters: T) -> Option<T> {
        RmClient::new(self.fd, self.key.client).control(object, command, parameters)
    }
}
