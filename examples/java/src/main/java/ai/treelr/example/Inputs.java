package ai.treelr.example;

import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.treelr.example.Scorer.Batch;
import ai.treelr.example.Scorer.Layout;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.LongBuffer;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** Makes one model's input tensors from a batch in the service's layout. An input that the model lacks is null. */
final class Inputs {
  private static final OrtEnvironment ENV = OrtEnvironment.getEnvironment();
  // Given a heap array, onnxruntime allocates native memory on each call, which only a garbage collection frees.
  private static final ThreadLocal<ByteBuffer> NUMBERS = new ThreadLocal<>();
  private static final ThreadLocal<ByteBuffer> IDS = new ThreadLocal<>();

  // Where each of the model's columns stands among the service's of its kind, or ~position among the other kind.
  private final int[] numbers;
  private final int[] text;
  private final int[] ids;
  private final boolean numbersAsSupplied;
  private final boolean idsAsSupplied;
  private final Layout layout;
  private final boolean float64;
  private final ModifiedUtf8 utf8;

  Inputs(Layout model, Layout layout, boolean float64, ModifiedUtf8 utf8) {
    numbers = places(model.numbers(), layout.numbers(), List.of(), "numeric");
    text = places(model.text(), layout.text(), layout.ids(), "text");
    ids = places(model.ids(), layout.ids(), layout.text(), "ID");
    numbersAsSupplied = model.numbers().equals(layout.numbers());
    idsAsSupplied = model.ids().equals(layout.ids());
    this.layout = layout;
    this.float64 = float64;
    this.utf8 = utf8;
  }

  OnnxTensor numberTensor(Batch batch) throws OrtException {
    int count = Math.multiplyExact(batch.rows(), numbers.length);
    ByteBuffer bytes = scratch(NUMBERS, count, float64 ? Double.BYTES : Float.BYTES);
    double[] supplied = batch.numbers();
    if (float64 && numbersAsSupplied) {
      bytes.asDoubleBuffer().put(supplied);
    } else {
      for (int row = 0, at = 0, stride = layout.numbers().size(); row < batch.rows(); row++) {
        for (int place : numbers) {
          if (float64) {
            bytes.putDouble(at++ * Double.BYTES, supplied[row * stride + place]);
          } else {
            bytes.putFloat(at++ * Float.BYTES, (float) supplied[row * stride + place]);
          }
        }
      }
    }
    long[] shape = {batch.rows(), numbers.length};
    return OnnxTensor.createTensor(ENV, bytes, shape, float64 ? OnnxJavaType.DOUBLE : OnnxJavaType.FLOAT);
  }

  OnnxTensor idTensor(Batch batch) throws OrtException {
    if (ids.length == 0) {
      return null;
    }
    LongBuffer cells = scratch(IDS, Math.multiplyExact(batch.rows(), ids.length), Long.BYTES).asLongBuffer();
    if (idsAsSupplied) {
      cells.put(batch.ids());
    } else {
      for (int row = 0, idStride = layout.ids().size(), textStride = layout.text().size(); row < batch.rows(); row++) {
        for (int place : ids) {
          cells.put(place >= 0
              ? batch.ids()[row * idStride + place]
              : Scorer.integerId(batch.text()[row * textStride + ~place]));
        }
      }
    }
    return OnnxTensor.createTensor(ENV, cells.flip(), new long[] {batch.rows(), ids.length});
  }

  OnnxTensor textTensor(Batch batch, Map<Integer, String> replaced) throws OrtException {
    if (text.length == 0) {
      return null;
    }
    String[] cells = new String[Math.multiplyExact(batch.rows(), text.length)];
    int idStride = layout.ids().size();
    for (int row = 0, at = 0, textStride = layout.text().size(); row < batch.rows(); row++) {
      for (int place : text) {
        if (place >= 0) {
          cells[at++] = Objects.requireNonNullElse(batch.text()[row * textStride + place], "");
        } else {
          long id = batch.ids()[row * idStride + ~place];
          cells[at++] = id == Scorer.MISSING_ID ? "" : Long.toString(id);
        }
      }
    }
    if (!replaced.isEmpty()) {
      replaced.forEach((index, cell) -> cells[index] = cell);
    }
    return utf8.createTensor(cells, new long[] {batch.rows(), text.length});
  }

  /** This thread's buffer, which only grows, with its limit after {@code count} values. */
  private static ByteBuffer scratch(ThreadLocal<ByteBuffer> buffers, int count, int bytesEach) {
    int size = Math.multiplyExact(count, bytesEach);
    ByteBuffer buffer = buffers.get();
    if (buffer == null || buffer.capacity() < size) {
      buffer = ByteBuffer.allocateDirect(Math.max(size, bytesEach)).order(ByteOrder.nativeOrder());
      buffers.set(buffer);
    }
    return buffer.clear().limit(size);
  }

  private static int[] places(List<String> wanted, List<String> sameKind, List<String> otherKind, String kind) {
    Map<String, Integer> places = new HashMap<>();
    for (int place = 0; place < sameKind.size(); place++) {
      places.putIfAbsent(sameKind.get(place), place);
    }
    for (int place = 0; place < otherKind.size(); place++) {
      String name = otherKind.get(place);
      if (places.getOrDefault(name, -1) >= 0) {
        throw new IllegalArgumentException("The layout has the column '" + name + "' in both text and ids. Keep one");
      }
      places.putIfAbsent(name, ~place);
    }
    for (String name : wanted) {
      if (!places.containsKey(name)) {
        throw new IllegalArgumentException(
            "The model needs the %s column '%s', which the service lacks".formatted(kind, name));
      }
    }
    return wanted.stream().mapToInt(places::get).toArray();
  }
}
