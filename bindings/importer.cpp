#include "importer.h"

#include <algorithm>
#include <array>

#include "keys.h"
#include "torch/tensors.h"

namespace stepwell::python {
namespace {

/// The first line of the pending Python error, which it clears.
std::string take_error() {
  const nb::python_error error;
  const std::string text = nb::str(error.value()).c_str();
  return text.substr(0, text.find('\n'));
}

nb::object capsule_of(nb::handle array, bool names_stream) {
  // Trainable tensors refuse to be exported.
  const nb::object plain =
      nb::hasattr(array, key("detach")) ? array.attr(key("detach"))() : nb::borrow(array);
  // The keywords by whether there is a stream, and whether a version. They are set under the GIL.
  static nb::handle keywords[2][2], version;
  if (!version) {
    keywords[0][1] = nb::make_tuple(key("max_version")).release();
    keywords[1][0] = nb::make_tuple(key("stream")).release();
    keywords[1][1] = nb::make_tuple(key("stream"), key("max_version")).release();
    version = nb::make_tuple(1, 0).release();
  }
  // -1 asks for no synchronisation. Without it, the producer has the default stream wait for its
  // own.
  const nb::int_ stream(-1);
  PyObject* const arguments[] = {plain.ptr(), names_stream ? stream.ptr() : version.ptr(),
                                 version.ptr()};
  const auto call = [&](bool has_version) {
    return nb::steal(PyObject_VectorcallMethod(key("__dlpack__").ptr(), arguments, 1,
                                               keywords[names_stream][has_version].ptr()));
  };
  nb::object capsule = call(true);
  if (!capsule &&
      PyErr_ExceptionMatches(PyExc_TypeError)) {  // DLPack's sign of a version below 1.0.
    PyErr_Clear();
    capsule = call(false);
  }
  if (!capsule) throw nb::python_error();
  return capsule;
}

}  // namespace

Importer::~Importer() {
  constexpr std::size_t kAhead = 16;  // The update has pushed these objects out of the cache.
  for (std::size_t i = 0; i < held_.size(); ++i) {
    if (i + kAhead < held_.size()) __builtin_prefetch(held_[i + kAhead], 1);
    Py_DECREF(held_[i]);
  }
}

/// The C exchange table exports without allocating. It has no read-only flag, so it serves only the
/// two libraries whose tensors are known to be writable.
const Importer::Producer& Importer::add_producer(nb::handle array) {
  PyTypeObject* const type = Py_TYPE(array.ptr());
  if (type->tp_name == std::string_view("numpy.ndarray")) {
    return producers_.emplace_back(Producer{type});
  }
  // Finding this out takes a tenth of a small call, so it is kept for PyTorch's own two classes.
  static std::array<Producer, 2> of_torch{};
  for (const Producer& known : of_torch) {
    if (known.type == type) return producers_.emplace_back(known);
  }
  const auto is_tensor_of = [&](const char* library) {
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), key(library).ptr());
    return module && nb::hasattr(module, key("Tensor")) &&
           nb::isinstance(array, module.attr(key("Tensor")));
  };
  Producer producer{type, nullptr, nullptr, is_tensor_of("torch"), is_tensor_of("paddle")};
  producer.names_stream = !producer.is_torch && !producer.is_paddle &&
                          nb::hasattr(array, key("__cuda_array_interface__"));
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule =
      nb::getattr(array.type(), key("__dlpack_c_exchange_api__"), nb::none());
  if ((producer.is_torch || producer.is_paddle) && PyCapsule_IsValid(capsule.ptr(), kName)) {
    const auto* table =
        static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    while (table && table->version.major != 1) table = table->prev_api;
    if (const auto* functions = reinterpret_cast<const DLPackExchangeAPI*>(table)) {
      producer.export_view = functions->dltensor_from_py_object_no_sync;
      producer.current_stream = functions->current_work_stream;
    }
  }
  if (producer.is_torch && torch::is_ordinary(array)) {
    of_torch[array.type().is(torch::tensor_type()) ? 0 : 1] = producer;
  }
  return producers_.emplace_back(producer);
}

bool Importer::try_view(nb::handle array, TensorView& view) {
  const Producer& producer = producer_of(array);
  const bool exports = producer.export_view &&
                       (!producer.is_paddle || nb::cast<bool>(array.attr(key("is_dense"))()));
  if (!(exports ? view_exported(producer, array, view) : view_capsule(producer, array, view))) {
    return false;
  }
  return view.device().type != DeviceType::cuda ||
         note_stream(producer, array, int{view.device().index});
}

/// Asks each library once for its current stream on each GPU.
bool Importer::note_stream(const Producer& producer, nb::handle array, int device) {
  const std::pair question(producer.type, device);
  if (std::ranges::find(asked_for_stream_, question) != asked_for_stream_.end()) return true;
  void* stream = nullptr;
  if (producer.current_stream) {
    if (producer.current_stream(kDLCUDA, device, &stream) != 0) return false;
  } else if (producer.names_stream) {
    const nb::object number = array.attr("__cuda_array_interface__").attr("get")("stream");
    constexpr std::uintptr_t kDefaultStream = 1;
    const auto handle = number.is_none() ? kDefaultStream : nb::cast<std::uintptr_t>(number);
    if (handle != kDefaultStream) stream = reinterpret_cast<void*>(handle);
  }
  const auto index = static_cast<std::size_t>(device);
  streams_.resize(std::max(streams_.size(), index + 1));
  const auto on_this_device = [&](const auto& asked) { return asked.second == device; };
  if (std::ranges::any_of(asked_for_stream_, on_this_device) && streams_[index] != stream) {
    PyErr_SetString(PyExc_ValueError, "its library is on another CUDA stream than the others'");
    return false;
  }
  streams_[index] = stream;
  asked_for_stream_.push_back(question);
  return true;
}

inline bool Importer::view_exported(const Producer& producer, nb::handle array, TensorView& view) {
  DLTensor tensor;
  if (producer.export_view(array.ptr(), &tensor) != 0) return false;
  held_.push_back(array.ptr());
  array.inc_ref();
  last_shape_ = tensor.shape;
  const bool has_gaps = tensor.ndim == 1 && tensor.strides && tensor.strides[0] != 1;
  if (tensor.ndim > 1 || has_gaps) {
    // They point into the tensor, which another thread may reshape.
    const auto keep = [&](std::int64_t*& numbers) {
      const auto count = static_cast<std::size_t>(tensor.ndim);
      auto* copy = std::pmr::polymorphic_allocator<std::int64_t>(&shapes_).allocate(count);
      std::copy_n(numbers, count, copy);
      numbers = copy;
    };
    keep(tensor.shape);
    if (tensor.strides) keep(tensor.strides);
  }
  new (&view) TensorView(TensorView::from_dlpack(tensor));  // In place: a copy would stall.
  return true;
}

/// The capsule stays unconsumed, so that it frees its tensor when it is dropped.
bool Importer::view_capsule(const Producer& producer, nb::handle array, TensorView& view) {
  last_shape_ = nullptr;
  nb::object capsule;
  try {
    capsule = capsule_of(array, producer.names_stream);
  } catch (nb::python_error& error) {
    error.restore();
    return false;
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    view = TensorView::from_dlpack(
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor);
  } else {
    const auto* managed = static_cast<DLManagedTensorVersioned*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (!managed) return false;
    view = TensorView::from_dlpack(managed->dl_tensor);
    if (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) {
      const std::span<const std::int64_t> shape(managed->dl_tensor.shape, view.shape().size());
      view = {static_cast<const void*>(view.data()), view.dtype(), shape, view.strides(),
              view.device()};
    }
  }
  held_.push_back(capsule.ptr());
  capsule.release();
  return true;
}

const char* Importer::fault_of(nb::handle array, const TensorView& view) {
  if (!is_torch(array)) return nullptr;
  if (!torch::has_storage(array, view)) {
    return " has no memory of its own: it is fake, its storage was freed, or it is a wrapper such "
           "as "
           "DTensor, which needs its local tensor here";
  }
  return torch::has_lazy_sign(array, view)
             ? " is a lazily conjugated or negated view; call resolve_conj().resolve_neg()"
             : nullptr;
}

void Importer::refuse(nb::handle array, const LateName& name) {
  const std::string cause = take_error();
  if (!nb::hasattr(array, "__dlpack__")) {
    throw nb::type_error(
        (name() + " must be an array that supports DLPack, got " + nb::inst_name(array).c_str())
            .c_str());
  }
  throw nb::value_error((name() + " must be a dense array in memory: " + cause).c_str());
}

void Importer::refuse_number(nb::handle value, const LateName& name) {
  const std::string cause = take_error();
  throw nb::type_error(
      (name() + " must be one number, got " + nb::inst_name(value).c_str() + ": " + cause).c_str());
}

}  // namespace stepwell::python
