//! Numbers and plain records, as one side of a transfer.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use petasos_na::provider::Span;
use smallvec::smallvec;

use super::buffer::{Layout, sealed};
use super::shape::Shape;
use super::strided::Strided;

/// What has a slice of numbers, or of `#[repr(C)]` records that derive [`bytemuck::Pod`].
pub trait Elements {
    /// The type of each.
    type Item: Pod;

    /// The slice.
    fn elements(&self) -> &[Self::Item];
}

/// [`Elements`] that can be changed.
pub trait ElementsMut: Elements {
    /// The slice.
    fn elements_mut(&mut self) -> &mut [Self::Item];
}

macro_rules! elements {
    ($([$($generics:tt)*] $type:ty, $item:ty, |$this:ident| $slice:expr;)*) => {$(
        impl<$($generics)*> Elements for $type {
            type Item = $item;

            fn elements(&self) -> &[$item] {
                let $this = self;
                $slice
            }
        }
    )*};
    (mut $([$($generics:tt)*] $type:ty, |$this:ident| $slice:expr;)*) => {$(
        impl<$($generics)*> ElementsMut for $type {
            fn elements_mut(&mut self) -> &mut [Self::Item] {
                let $this = self;
                $slice
            }
        }
    )*};
}

elements! {
    [T: Pod] [T], T, |it| it;
    [T: Pod, const N: usize] [T; N], T, |it| it;
    [T: Pod] Vec<T>, T, |it| it;
    [] crate::PoolBuf, u8, |it| it;
    [E: Elements + ?Sized] &E, E::Item, |it| E::elements(it);
    [E: Elements + ?Sized] &mut E, E::Item, |it| E::elements(it);
    [E: Elements + ?Sized] Box<E>, E::Item, |it| E::elements(it);
    [E: Elements + ?Sized] Arc<E>, E::Item, |it| E::elements(it);
}

elements! { mut
    [T: Pod] [T], |it| it;
    [T: Pod, const N: usize] [T; N], |it| it;
    [T: Pod] Vec<T>, |it| it;
    [] crate::PoolBuf, |it| it;
    [E: ElementsMut + ?Sized] &mut E, |it| E::elements_mut(it);
    [E: ElementsMut + ?Sized] Box<E>, |it| E::elements_mut(it);
}

/// A buffer of numbers or plain records, as one side of a transfer: all of it, or a [`Shape`].
///
/// Its bytes travel as they lie in memory, in this host's byte order.
///
/// ```
/// # use petasos_bulk::memory as petasos;
/// use petasos::{Array, Shape};
///
/// let matrix = vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
/// let column = Array::shaped(matrix, Shape::block([2, 3], [0..2, 1..2])?); // 2.0 and 5.0 travel
/// assert_eq!(column.into_inner().len(), 6);
/// # Ok::<(), petasos_na::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Array<B> {
    buffer: B,
    shape: Option<Shape>,
}

impl<B: Elements> Array<B> {
    /// All of `buffer`. A transfer must move a whole number of elements.
    pub fn new(buffer: B) -> Self {
        Self { buffer, shape: None }
    }

    /// The elements of `buffer` that `shape` picks. A pull must fill them, unless it has `at` or
    /// `ranges`. If the shape does not fit, exposing or moving this is an error.
    pub fn shaped(buffer: B, shape: Shape) -> Self {
        Self { buffer, shape: Some(shape) }
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    fn layout_of(&self, all: Span) -> Layout<Self> {
        let element = size_of::<B::Item>();
        match &self.shape {
            None => Layout::Host(smallvec![all], element),
            Some(shape) => Layout::Strided(Strided::within(all, element, shape), element),
        }
    }
}

impl<B: Elements> From<B> for Array<B> {
    fn from(buffer: B) -> Self {
        Self::new(buffer)
    }
}

impl<B> Deref for Array<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

impl<B: Elements> sealed::Readable for Array<B> {
    fn layout(&self) -> Layout<Self> {
        self.layout_of(Span::of(bytemuck::cast_slice(self.buffer.elements())))
    }
}

impl<B: ElementsMut> sealed::Writable for Array<B> {
    fn layout_mut(&mut self) -> Layout<Self> {
        let all = Span::of_mut(bytemuck::cast_slice_mut(self.buffer.elements_mut()));
        self.layout_of(all)
    }
}
