//! A session with its one sequence, and the reply that is under way between two calls.

use std::ptr::NonNull;
use std::sync::Arc;

use whipcrack_engine::{Generation, Piece, Reply, Sampling, Sequence, Session};

use crate::model::Opened;
use crate::status::{Result, invalid};

pub(crate) struct Speaker {
    /// Borrows from `seat` and from `model`.
    turn: Option<Turn<'static>>,
    /// A leaked box: moving or borrowing a real one would end the turn's borrow.
    seat: NonNull<Seat>,
    model: Arc<Opened>,
}

pub(crate) struct Seat {
    pub session: Session,
    pub sequence: Sequence,
}

struct Turn<'a> {
    tokens: Generation<'a>,
    reply: Reply<'a>,
    /// The tokens that it may yet generate.
    left: usize,
}

/// Why a reply is over.
pub(crate) enum End {
    Stopped,
    Limit,
    Context,
}

// SAFETY: the pointer owns its seat, and a seat and a turn can both be sent.
unsafe impl Send for Speaker {}

const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<(Seat, Turn, Arc<Opened>)>();
};

impl Speaker {
    pub fn new(model: Arc<Opened>, mut session: Session) -> Result<Self> {
        let sequence = session.admit(session.blueprint().context(), Sampling::GREEDY)?;
        Ok(Self { turn: None, seat: Box::leak(Box::new(Seat { session, sequence })).into(), model })
    }

    /// Ends any reply that is under way.
    pub fn seat(&mut self) -> &mut Seat {
        self.turn = None;
        // SAFETY: nothing else borrows it now.
        unsafe { self.seat.as_mut() }
    }

    /// Appends the end of a prompt, from index `from` on, and starts a reply of up to `left` tokens.
    pub fn start(
        &mut self,
        (prompt, from): (&[u32], usize),
        (left, stops): (usize, Vec<String>),
        raw: bool,
    ) -> Result {
        self.turn = None;
        // SAFETY: the turn is dropped before the seat is borrowed again, and before either is freed.
        let (seat, model) = unsafe { (self.seat.as_mut(), &*Arc::as_ptr(&self.model)) };
        let tokenizer = model.tokenizer()?;
        let reply =
            if raw { Reply::raw(tokenizer, &stops) } else { Reply::to(prompt, tokenizer, &stops) };
        let tokens = seat.session.generate(&seat.sequence, &prompt[from..])?;
        self.turn = Some(Turn { tokens, reply, left });
        Ok(())
    }

    /// The reply's next token if it has room for one, and the text that is settled by that.
    pub fn next(&mut self) -> Result<(Option<u32>, Piece, Option<End>)> {
        let idle = || invalid("no reply is under way; start one with whip_session_generate");
        let mut turn = self.turn.take().ok_or_else(idle)?;
        let Some(token) = turn.tokens.next().transpose()? else {
            return Ok((None, turn.reply.finish(), Some(End::Context)));
        };
        let mut piece = turn.reply.push(token);
        turn.left -= 1;
        if turn.reply.has_ended() {
            return Ok((Some(token), piece, Some(End::Stopped)));
        }
        if turn.left == 0 {
            let rest = turn.reply.finish();
            piece.thought += &rest.thought;
            piece.answer += &rest.answer;
            return Ok((Some(token), piece, Some(End::Limit)));
        }
        self.turn = Some(turn);
        Ok((Some(token), piece, None))
    }
}

impl Drop for Speaker {
    fn drop(&mut self) {
        // SAFETY: it was leaked from a box, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.seat()) });
    }
}
